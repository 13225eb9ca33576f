"""Gemma 2 and 3: a norm on both sides of each block, GELU, and windows on most layers.

Gemma 2 caps its attention scores. Gemma 3 normalizes queries and keys instead, and gives window
layers and full layers a RoPE each.
"""

from collections.abc import Callable
from typing import ClassVar, TypeVar

import torch
from msgspec.structs import replace
from torch import Tensor

from aserve.core.rope_config import Positive, RopeConfig, Size
from aserve.kernels.activation.reference import GEGLU
from aserve.kernels.batch import Batch
from aserve.kernels.gemm.reference import GemmInput
from aserve.layers.attention import Attention, CacheSharingAttention
from aserve.layers.loader import Loader
from aserve.layers.mlp import MLP
from aserve.layers.module import Module
from aserve.layers.norm import OutputNorm, RMSNorm
from aserve.layers.partition import Partition
from aserve.layers.rotary import Rotary
from aserve.models.base import Carry
from aserve.models.decoder import ATTENTION_KINDS, Decoder, DecoderConfig


class GemmaConfig(DecoderConfig, frozen=True, kw_only=True):
    """What Gemma 2, 3 and 4 share."""

    layer_kinds: ClassVar[tuple[str, ...]] = ATTENTION_KINDS
    activations: ClassVar[tuple[str, ...]] = ("gelu_pytorch_tanh", "gelu")

    hidden_act: str = "gelu"  # some files have it, but only `hidden_activation` counts
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    tie_word_embeddings: bool = True
    attention_bias: bool = False
    hidden_activation: str | None = None
    sliding_window: int | None = 4096
    sliding_window_pattern: Size = 6  # without `layer_types`, the last of so many layers is full
    final_logit_softcapping: Positive | None = None
    use_bidirectional_attention: bool | str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if (named := self.hidden_activation) not in (None, "gelu_pytorch_tanh"):
            raise ValueError(f"the activation {named} is not supported, only gelu_pytorch_tanh")
        if self.use_bidirectional_attention not in (None, False, "vision"):
            raise ValueError("use_bidirectional_attention is not supported for text")

    def slides(self, layer: int) -> bool:
        if self.layer_types:
            return self.layer_types[layer] == "sliding_attention"
        return (layer + 1) % self.sliding_window_pattern > 0

    def window(self, layer: int) -> int | None:
        return self.sliding_window if self.slides(layer) else None

    def layer_rope(self, layer: int) -> RopeConfig:
        return self.rope

    def rope_of_kind(self, layer: int, **settings: object) -> RopeConfig:
        """From the entry of `rope_parameters` for this kind of layer."""
        kind = "sliding_attention" if self.slides(layer) else "full_attention"
        return replace(
            self, rope_parameters=(self.rope_parameters or {}).get(kind), **settings
        ).rope


class Gemma2Config(GemmaConfig, frozen=True, kw_only=True):
    norms_add_one: ClassVar[bool] = True

    sliding_window_pattern: Size = 2
    query_pre_attn_scalar: Positive = 256.0  # in place of the head size, in the scores' scale
    attn_logit_softcapping: Positive | None = 50.0
    final_logit_softcapping: Positive | None = 30.0


class Gemma3Config(Gemma2Config, frozen=True, kw_only=True):
    sliding_window_pattern: Size = 6
    rope_theta: float | None = 1e6
    rope_local_base_freq: float = 1e4
    attn_logit_softcapping: Positive | None = None
    final_logit_softcapping: Positive | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.attn_logit_softcapping:  # transformers reads the key, and then ignores it
            raise ValueError("attn_logit_softcapping is not supported for Gemma 3")

    def layer_rope(self, layer: int) -> RopeConfig:
        if self.slides(layer):
            return self.rope_of_kind(layer, rope_theta=self.rope_local_base_freq, rope_scaling=None)
        return self.rope_of_kind(layer)


class GemmaLayer(Module):
    """h = x + norm(attention(norm(x))), then h + norm(mlp(norm(h)))."""

    def __init__(
        self, name: str, config: GemmaConfig, attention: Attention | CacheSharingAttention, mlp: MLP
    ) -> None:
        sizes = config.hidden_size, *config.norm
        self.attention_norm = RMSNorm(f"{name}.input_layernorm", *sizes)
        self.attention = attention
        self.attention_output_norm = OutputNorm(f"{name}.post_attention_layernorm", *sizes)
        self.mlp_norm = RMSNorm(f"{name}.pre_feedforward_layernorm", *sizes)
        self.mlp = mlp
        self.mlp_output_norm = OutputNorm(f"{name}.post_feedforward_layernorm", *sizes)

    def __call__(
        self, x: Tensor, residual: Tensor | None, batch: Batch, needed: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        normed, residual = self.attention_norm.add_normalize(x, residual, self.attention.takes)
        x = self.attention(normed, batch)
        if needed is not None:
            x, residual = x[needed], residual[needed]
        x = self.attention_output_norm(x)
        normed, residual = self.mlp_norm.add_normalize(x, residual, self.mlp.takes)
        return self.feed_forward(normed, residual), residual

    def feed_forward(self, normed: GemmInput, residual: Tensor) -> Tensor:
        return self.mlp_output_norm(self.mlp(normed))


G = TypeVar("G", bound=GemmaConfig)


class GemmaDecoder(Decoder[G]):
    partial_sums = False

    def __init__(self, config: G, partition: Partition) -> None:
        self._rotaries: dict[tuple[RopeConfig, int], Rotary] = {}
        super().__init__(config, partition)

    def layer_rotary(self, layer: int, size: int) -> Rotary:
        rope = self.config.layer_rope(layer)
        return self._rotaries.setdefault((rope, size), Rotary(rope, size))

    def load_stage(self, loader: Loader, on_layer: Callable[[int], None]) -> None:
        super().load_stage(loader, on_layer)
        # The models were trained with this factor rounded to their dtype.
        scale = torch.tensor(self.config.hidden_size**0.5, dtype=loader.checkpoint.dtype)
        self._embedding_scale = scale.item()

    def embed(self, ids: Tensor) -> Carry:
        return {"hidden": super().embed(ids)["hidden"] * self._embedding_scale}

    def logits(self, hidden: Tensor) -> Tensor:
        logits, cap = super().logits(hidden), self.config.final_logit_softcapping
        return logits if cap is None else logits.div_(cap).tanh_().mul_(cap)


class Gemma2ForCausalLM(GemmaDecoder[Gemma2Config]):
    Config: ClassVar[type] = Gemma2Config

    def build_layer(self, name: str, index: int) -> Module:
        config, partition = self.config, self.partition
        attention = Attention(
            f"{name}.self_attn",
            partition,
            self.layer_rotary(index, config.head_size),
            *config.attention_sizes,
            window=config.window(index),
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
            qk_norm=config.norm if isinstance(config, Gemma3Config) else None,
            scale=config.query_pre_attn_scalar**-0.5,
            soft_cap=config.attn_logit_softcapping,
        )
        hidden, inner = config.hidden_size, config.intermediate_size
        mlp = MLP(f"{name}.mlp", hidden, inner, partition, activation=GEGLU)
        return GemmaLayer(name, config, attention, mlp)


class Gemma3ForCausalLM(Gemma2ForCausalLM):
    Config = Gemma3Config
