"""GLM-4 MoE: attention that rotates half of each head, and DeepSeek V3's experts."""

from typing import ClassVar

from aserve.core.rope_config import Count, Positive, Share, Size
from aserve.kernels.experts.reference import Routing
from aserve.layers.attention import Attention
from aserve.layers.mlp import MLP
from aserve.layers.module import Module
from aserve.models.decoder import Decoder, DecoderConfig
from aserve.models.llama import LlamaLayer
from aserve.moe.block import MoEBlock


class Glm4MoeConfig(DecoderConfig, frozen=True, kw_only=True):
    partial_rotary: ClassVar[bool] = True

    partial_rotary_factor: Share | None = 0.5
    rms_norm_eps: Positive = 1e-5
    attention_bias: bool = False
    use_qk_norm: bool = False
    first_k_dense_replace: Count = 1
    moe_intermediate_size: Size
    n_routed_experts: Size
    n_shared_experts: Count = 1
    num_experts_per_tok: Size
    n_group: Size = 1
    topk_group: Size = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: float = 1.0
    num_nextn_predict_layers: Count = 1


class Glm4MoeForCausalLM(Decoder[Glm4MoeConfig]):
    Config = Glm4MoeConfig
    has_mtp = True

    def build_layer(self, name: str, index: int) -> Module:
        config = self.config
        attention = Attention(
            f"{name}.self_attn",
            self.partition,
            self.rotary,
            *config.attention_sizes,
            head_size=config.head_size,
            qkv_bias=config.attention_bias,
            qk_norm=config.norm if config.use_qk_norm else None,
        )
        return LlamaLayer(name, config, attention, self.build_mlp(f"{name}.mlp", index))

    def build_mlp(self, name: str, index: int) -> MLP | MoEBlock:
        config, hidden = self.config, self.config.hidden_size
        if index < config.first_k_dense_replace:
            return MLP(name, hidden, config.intermediate_size, self.partition)
        routing = Routing(
            count=config.n_routed_experts,
            per_token=config.num_experts_per_tok,
            scoring="sigmoid",
            float32=True,
            normalize=config.norm_topk_prob,
            scale=config.routed_scaling_factor,
            groups=config.n_group,
            groups_per_token=config.topk_group,
        )
        inner = config.moe_intermediate_size
        shared = config.n_shared_experts * inner
        return MoEBlock(
            name, self.partition, routing, hidden=hidden, inner=inner, shared_width=shared
        )
