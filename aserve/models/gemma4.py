"""Gemma 4: Gemma 3's layers, with wider heads on the full ones and normalized values.

The larger models take those layers' values from k_proj, and one has experts beside each MLP. The
smaller ones give each layer an embedding of its own, and their last layers keep no cache.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar

import msgspec
from torch import Tensor

from aserve.core.placement import Placement
from aserve.core.rope_config import Count, RopeConfig, Size
from aserve.kernels.activation.reference import GEGLU
from aserve.kernels.batch import Batch, Overlay
from aserve.kernels.experts.reference import Routing
from aserve.layers.attention import Attention, CacheSharingAttention
from aserve.layers.mlp import MLP
from aserve.layers.module import Module
from aserve.layers.partition import Partition
from aserve.models.base import Carry
from aserve.models.decoder import LayerCall
from aserve.models.gemma import GemmaConfig, GemmaDecoder
from aserve.models.gemma4_layers import Gemma4Layer, Gemma4MoE, PerLayerEmbedding

_ROPES = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {
        "rope_type": "proportional",
        "rope_theta": 1e6,
        "partial_rotary_factor": 0.25,
    },
}


class LayerSizes(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    head_dim: Size | None = None
    num_key_value_heads: Size | None = None


class Gemma4Config(GemmaConfig, frozen=True, kw_only=True):
    rope_parameters: dict[str, Any] | None = msgspec.field(default_factory=_ROPES.copy)
    sliding_window: int | None = 512
    global_head_dim: Size = 512
    num_global_key_value_heads: Size | None = None
    per_layer_config: dict[str, LayerSizes] | None = None  # newer files' form of the two above
    attention_k_eq_v: bool = False
    num_kv_shared_layers: Count = 0
    use_double_wide_mlp: bool = False
    hidden_size_per_layer_input: Count | None = 256
    vocab_size_per_layer_input: Count = 262144
    pad_token_id: Count = 0
    enable_moe_block: bool = False
    num_experts: Size | None = None
    top_k_experts: Size | None = None
    moe_intermediate_size: Size | None = None

    def slides(self, layer: int) -> bool:
        return layer < self.num_hidden_layers - 1 and super().slides(layer)

    def layer_rope(self, layer: int) -> RopeConfig:
        return self.rope_of_kind(layer)

    def layer_sizes(self, layer: int) -> LayerSizes:
        if self.per_layer_config is not None:
            listed = {int(index): sizes for index, sizes in self.per_layer_config.items()}
            return listed.get(layer, LayerSizes())
        if self.slides(layer):
            return LayerSizes()
        kv_heads = self.num_global_key_value_heads if self.attention_k_eq_v else None
        return LayerSizes(self.global_head_dim, kv_heads)

    def shares_cache(self, layer: int) -> bool:
        return layer >= self.num_hidden_layers - self.num_kv_shared_layers


class Gemma4UnifiedConfig(Gemma4Config, frozen=True, kw_only=True):
    sliding_window: int | None = 1024
    hidden_size_per_layer_input: Count | None = 0


class Gemma4ForCausalLM(GemmaDecoder[Gemma4Config]):
    Config: ClassVar[type] = Gemma4Config

    def __init__(self, config: Gemma4Config, partition: Partition) -> None:
        # The latest layer with a cache and its attention, by whether it has a window.
        self._latest: dict[bool, tuple[int, Attention]] = {}
        self._per_layer = None
        if width := config.hidden_size_per_layer_input:
            if (vocabulary := config.vocab_size_per_layer_input) < config.vocab_size:
                raise ValueError("vocab_size_per_layer_input is less than vocab_size")
            self._per_layer = PerLayerEmbedding(config, partition, vocabulary, width)
        super().__init__(config, partition)
        if width:
            self.carry["per_layer"] = config.num_hidden_layers * width

    def build_layer(self, name: str, index: int) -> Module:
        config, partition, hidden = self.config, self.partition, self.config.hidden_size
        wide = config.use_double_wide_mlp and config.shares_cache(index)
        inner = config.intermediate_size * (1 + wide)
        mlp = MLP(f"{name}.mlp", hidden, inner, partition, activation=GEGLU)
        attention = self.build_attention(f"{name}.self_attn", index)
        experts = self.build_experts(name) if config.enable_moe_block else None
        width = config.hidden_size_per_layer_input or 0
        return Gemma4Layer(name, config, partition, attention, mlp, experts, width)

    def build_attention(self, name: str, index: int) -> Attention | CacheSharingAttention:
        config, slides = self.config, self.config.slides(index)
        (hidden, heads, kv_heads), bias = config.attention_sizes, config.attention_bias
        if config.shares_cache(index):
            if slides not in self._latest:
                raise ValueError(f"num_kv_shared_layers leaves layer {index} no cache to share")
            first, source = self._latest[slides]
            self.last_together = max(self.last_together, config.num_hidden_layers - first)
            return CacheSharingAttention(name, source, hidden, config.norm, bias=bias)
        sizes = config.layer_sizes(index)
        attention = Attention(
            name,
            self.partition,
            self.layer_rotary(index, sizes.head_dim or config.head_size),
            hidden,
            heads,
            sizes.num_key_value_heads or kv_heads,
            window=config.window(index),
            qkv_bias=bias,
            output_bias=bias,
            qk_norm=config.norm,
            value_norm=True,
            values_from_keys=config.attention_k_eq_v and not slides,
            scale=1.0,
        )
        self._latest[slides] = index, attention
        return attention

    def build_experts(self, layer: str) -> Gemma4MoE:
        config = self.config
        if not (config.num_experts and config.top_k_experts and config.moe_intermediate_size):
            raise ValueError("experts need num_experts, top_k_experts and moe_intermediate_size")
        routing = Routing(count=config.num_experts, per_token=config.top_k_experts)
        hidden, inner = config.hidden_size, config.moe_intermediate_size
        return Gemma4MoE(layer, self.partition, routing, hidden, inner)

    def declared_name(self, stored: str) -> str:
        """Some NVFP4 checkpoints keep their experts under vLLM's name for the block."""
        return stored.replace(".moe.experts.", ".experts.")

    def ignores(self, tensor: str) -> bool:
        """Layers that share a cache are published with key and value weights all the same."""
        layers = filter(self.config.shares_cache, range(self.config.num_hidden_layers))
        stems = (f"{self.layers_name}.{n}.self_attn.{x}_" for n in layers for x in "kv")
        return tensor.startswith(tuple(stems))

    def keep_stage(self, placement: Placement, layers: range) -> None:
        super().keep_stage(placement, layers)
        self._is_last_stage = placement.samples
        self._latest.clear()
        if not placement.embeds:
            self._per_layer = None

    def embed(self, ids: Tensor) -> Carry:
        if self._per_layer is None:
            return super().embed(ids)
        looked_up = self._per_layer.look_up(ids)
        carry = super().embed(ids)
        return carry | {"per_layer": self._per_layer.mix(looked_up, carry["hidden"])}

    def embed_with_images(self, ids: Tensor, overlay: Overlay) -> Carry:
        if self._per_layer is None:
            return super().embed_with_images(ids, overlay)
        looked_up = self._per_layer.look_up(
            ids.masked_fill(overlay.chosen, self.config.pad_token_id)
        )
        hidden = overlay.over(super().embed(ids)["hidden"])
        return {"hidden": hidden, "per_layer": self._per_layer.mix(looked_up, hidden)}

    def layer_calls(self, carry: Carry) -> Sequence[LayerCall]:
        calls: Sequence[Callable[..., Any]] = super().layer_calls(carry)
        if "per_layer" not in carry:
            return calls
        inputs = carry["per_layer"].chunk(self.config.num_hidden_layers, dim=1)
        return [partial(call, own=inputs[n]) for call, n in zip(calls, self._held, strict=True)]

    def forward(self, carry: Carry, batch: Batch, out: Carry) -> None:
        super().forward(carry, batch, out)
        if self._per_layer is not None and not self._is_last_stage:
            out["per_layer"].copy_(carry["per_layer"])


class Gemma4UnifiedForCausalLM(Gemma4ForCausalLM):
    """The language model of the Gemma 4 that has no vision or audio encoder."""

    Config = Gemma4UnifiedConfig
