"""Granite, dense and MoE: Llama with constant factors on embeddings, scores, blocks and logits."""

from typing import ClassVar

from torch import Tensor

from aserve.core.rope_config import Positive, Size
from aserve.kernels.batch import Overlay
from aserve.kernels.experts.reference import Routing
from aserve.layers.attention import Attention
from aserve.layers.mlp import MLP
from aserve.layers.module import Module
from aserve.models.base import Carry
from aserve.models.decoder import Decoder
from aserve.models.llama import LlamaConfig, LlamaLayer
from aserve.moe.block import MoEBlock
from aserve.moe.stacks import ExpertNames

GRANITE_EXPERTS = ExpertNames("router.layer", stacks=("input_linear", "output_linear"))


class GraniteConfig(LlamaConfig, frozen=True, kw_only=True):
    embedding_multiplier: Positive = 1.0
    attention_multiplier: Positive | None = 1.0  # in place of 1 / sqrt(head size)
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0


class GraniteMoeConfig(GraniteConfig, frozen=True, kw_only=True):
    num_local_experts: Size
    num_experts_per_tok: Size


class GraniteForCausalLM(Decoder[GraniteConfig]):
    Config: ClassVar[type] = GraniteConfig

    def build_layer(self, name: str, index: int) -> Module:
        config = self.config
        attention = Attention(
            f"{name}.self_attn",
            self.partition,
            self.rotary,
            *config.attention_sizes,
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
            scale=config.attention_multiplier,
        )
        return LlamaLayer(name, config, attention, self.build_mlp(name), config.residual_multiplier)

    def build_mlp(self, layer: str) -> MLP | MoEBlock:
        hidden, inner = self.config.hidden_size, self.config.intermediate_size
        return MLP(f"{layer}.mlp", hidden, inner, self.partition, bias=self.config.mlp_bias)

    def embed(self, ids: Tensor) -> Carry:
        return {"hidden": super().embed(ids)["hidden"] * self.config.embedding_multiplier}

    def embed_with_images(self, ids: Tensor, overlay: Overlay) -> Carry:
        vectors = overlay.vectors * self.config.embedding_multiplier
        return super().embed_with_images(ids, overlay._replace(vectors=vectors))

    def logits(self, hidden: Tensor) -> Tensor:
        return super().logits(hidden) / self.config.logits_scaling


class GraniteMoeForCausalLM(GraniteForCausalLM):
    Config = GraniteMoeConfig
    config: GraniteMoeConfig

    def build_mlp(self, layer: str) -> MoEBlock:
        config = self.config
        return MoEBlock(
            f"{layer}.block_sparse_moe",
            self.partition,
            Routing(count=config.num_local_experts, per_token=config.num_experts_per_tok),
            hidden=config.hidden_size,
            inner=config.intermediate_size,
            names=GRANITE_EXPERTS,
        )
