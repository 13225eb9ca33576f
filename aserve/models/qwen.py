"""Qwen2: Llama with biases on Q, K and V. Qwen3: with norms on Q and K, dense or MoE."""

from typing import ClassVar

from aserve.core.rope_config import Size
from aserve.kernels.experts.reference import Routing
from aserve.layers.attention import Attention
from aserve.layers.mlp import MLP
from aserve.layers.module import Module
from aserve.models.decoder import ATTENTION_KINDS, Decoder, DecoderConfig
from aserve.models.llama import LlamaLayer
from aserve.moe.block import MoEBlock


class Qwen2Config(DecoderConfig, frozen=True, kw_only=True):
    layer_kinds: ClassVar[tuple[str, ...]] = ATTENTION_KINDS

    use_sliding_window: bool = False
    sliding_window: int | None = 4096
    max_window_layers: int | None = 28  # in spite of its name, the first layer with a window

    @property
    def listed_layers(self) -> tuple[str, ...]:
        return super().listed_layers if self.use_sliding_window else ()

    def window(self, layer: int) -> int | None:
        if not self.use_sliding_window:
            return None
        if self.listed_layers:
            return super().window(layer)
        return self.sliding_window if layer >= self.first_window_layer else None

    @property
    def first_window_layer(self) -> int:
        return self.max_window_layers or 0


class Qwen3Config(Qwen2Config, frozen=True, kw_only=True):
    head_dim: Size | None = 128
    attention_bias: bool = False


class Qwen3MoeConfig(Qwen3Config, frozen=True, kw_only=True):
    layer_kinds: ClassVar[tuple[str, ...]] = ()

    head_dim: Size | None = None
    num_experts: Size | None = None
    num_local_experts: Size | None = None  # as newer releases of transformers write `num_experts`
    num_experts_per_tok: Size
    moe_intermediate_size: Size
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: tuple[int, ...] | None = None

    @property
    def first_window_layer(self) -> int:
        return 0  # transformers ignores `max_window_layers` in this family


class Qwen2ForCausalLM(Decoder[Qwen2Config]):
    Config = Qwen2Config

    def build_layer(self, name: str, index: int) -> Module:
        config = self.config
        attention = Attention(
            f"{name}.self_attn",
            self.partition,
            self.rotary,
            *config.attention_sizes,
            window=config.window(index),
            qkv_bias=True,
        )
        mlp = MLP(f"{name}.mlp", config.hidden_size, config.intermediate_size, self.partition)
        return LlamaLayer(name, config, attention, mlp)


class Qwen3ForCausalLM(Decoder[Qwen3Config]):
    Config: ClassVar[type] = Qwen3Config

    def build_layer(self, name: str, index: int) -> Module:
        config = self.config
        attention = Attention(
            f"{name}.self_attn",
            self.partition,
            self.rotary,
            *config.attention_sizes,
            window=config.window(index),
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
            qk_norm=config.norm,
        )
        return LlamaLayer(name, config, attention, self.build_mlp(f"{name}.mlp", index))

    def build_mlp(self, name: str, index: int) -> MLP | MoEBlock:
        config = self.config
        return MLP(name, config.hidden_size, config.intermediate_size, self.partition)


class Qwen3MoeForCausalLM(Qwen3ForCausalLM):
    Config = Qwen3MoeConfig
    config: Qwen3MoeConfig

    def build_mlp(self, name: str, index: int) -> MLP | MoEBlock:
        config = self.config
        if index in (config.mlp_only_layers or ()) or (index + 1) % config.decoder_sparse_step:
            return super().build_mlp(name, index)
        if (count := config.num_experts or config.num_local_experts) is None:
            raise ValueError("it lacks the key num_experts")
        routing = Routing(
            count=count, per_token=config.num_experts_per_tok, normalize=config.norm_topk_prob
        )
        hidden, inner = config.hidden_size, config.moe_intermediate_size
        return MoEBlock(name, self.partition, routing, hidden=hidden, inner=inner)
