"""Mistral and Ministral: Llama with sliding windows. Mixtral: the same, with experts."""

from typing import ClassVar

from aserve.core.rope_config import Positive, Size
from aserve.kernels.experts.reference import Routing
from aserve.layers.attention import Attention
from aserve.layers.mlp import MLP
from aserve.layers.module import Module
from aserve.models.decoder import ATTENTION_KINDS, Decoder, DecoderConfig
from aserve.models.llama import LlamaLayer
from aserve.moe.block import MoEBlock
from aserve.moe.stacks import ExpertNames


class MistralConfig(DecoderConfig, frozen=True, kw_only=True):
    layer_kinds: ClassVar[tuple[str, ...]] = ATTENTION_KINDS

    sliding_window: int | None = 4096

    def window(self, layer: int) -> int | None:
        return super().window(layer) if self.listed_layers else self.sliding_window


class MixtralConfig(MistralConfig, frozen=True, kw_only=True):
    layer_kinds: ClassVar[tuple[str, ...]] = ()

    sliding_window: int | None = None
    rms_norm_eps: Positive = 1e-5
    rope_theta: float | None = 1e6
    num_local_experts: Size
    num_experts_per_tok: Size


class MistralForCausalLM(Decoder[MistralConfig]):
    Config: ClassVar[type] = MistralConfig

    def build_layer(self, name: str, index: int) -> Module:
        config = self.config
        attention = Attention(
            f"{name}.self_attn",
            self.partition,
            self.rotary,
            *config.attention_sizes,
            window=config.window(index),
        )
        return LlamaLayer(name, config, attention, self.build_mlp(name))

    def build_mlp(self, layer: str) -> MLP | MoEBlock:
        hidden, inner = self.config.hidden_size, self.config.intermediate_size
        return MLP(f"{layer}.mlp", hidden, inner, self.partition)


MinistralForCausalLM = MistralForCausalLM  # transformers' name for a Mistral with `layer_types`


class MixtralForCausalLM(MistralForCausalLM):
    Config = MixtralConfig
    config: MixtralConfig

    def build_mlp(self, layer: str) -> MoEBlock:
        config = self.config
        return MoEBlock(
            f"{layer}.block_sparse_moe",
            self.partition,
            Routing(count=config.num_local_experts, per_token=config.num_experts_per_tok),
            hidden=config.hidden_size,
            inner=config.intermediate_size,
            names=ExpertNames(projections=("w1", "w3", "w2")),
        )
