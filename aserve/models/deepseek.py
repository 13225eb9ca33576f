"""DeepSeek V2 to V3.2: latent attention, a few dense layers, and then routed and shared experts.

V2 routes by softmax, optionally within the best groups of experts. V3 routes by sigmoid, always
within the best groups, with a learned bias that affects the choice but not the weights. V3.2 adds
an indexer, which picks the tokens to attend to.
"""

import math
from typing import Any, ClassVar, Literal

from aserve.core.rope_config import Count, Size
from aserve.kernels.experts.reference import Routing
from aserve.layers.indexer import Indexer, IndexerSizes, TokenKeys
from aserve.layers.latent_attention import LatentAttention
from aserve.layers.mlp import MLP
from aserve.layers.module import Module
from aserve.layers.sparse_latent_attention import SparseLatentAttention
from aserve.models.decoder import Decoder
from aserve.models.llama import LlamaConfig, LlamaLayer
from aserve.moe.block import MoEBlock


class DeepseekV2Config(LlamaConfig, frozen=True, kw_only=True):
    q_lora_rank: Size | None = 1536
    kv_lora_rank: Size
    qk_nope_head_dim: Size
    qk_rope_head_dim: Size
    v_head_dim: Size
    rope_interleave: bool = True
    first_k_dense_replace: Count = 0
    moe_layer_freq: int | None = None
    moe_intermediate_size: Size
    n_routed_experts: Size
    n_shared_experts: Count | None = 2
    num_experts_per_tok: Size
    n_group: Count | None = None
    topk_group: Count | None = None
    topk_method: str | None = None
    scoring_func: str | None = None
    norm_topk_prob: bool | None = False
    routed_scaling_factor: float = 1.0

    @property
    def head_size(self) -> int:
        return self.qk_rope_head_dim  # the only part of a head that is rotated

    @property
    def softmax_scale(self) -> float:
        scale, rope = float((self.qk_nope_head_dim + self.qk_rope_head_dim) ** -0.5), self.rope
        if rope.rope_type != "default" and rope.mscale_all_dim:
            scale *= (1 + 0.1 * rope.mscale_all_dim * math.log(max(rope.factor, 1))) ** 2
        return scale

    def is_dense(self, layer: int) -> bool:
        return layer < self.first_k_dense_replace

    def routing(self) -> Routing:
        self.require(
            topk_method=["greedy", "group_limited_greedy"],
            scoring_func=["softmax"],
            norm_topk_prob=[False],
        )
        return self._routing(sigmoid=False, grouped=self.topk_method == "group_limited_greedy")

    def require(self, **supported: list[object]) -> None:
        for key, values in supported.items():
            if (value := getattr(self, key)) not in (None, *values):
                raise ValueError(f"{key}={value} is not supported for this version of DeepSeek")

    def _routing(self, *, sigmoid: bool, grouped: bool) -> Routing:
        groups, groups_per_token = (self.n_group, self.topk_group) if grouped else (1, 1)
        if not groups or not groups_per_token:
            raise ValueError("routing by group needs n_group and topk_group")
        return Routing(
            count=self.n_routed_experts,
            per_token=self.num_experts_per_tok,
            scoring="sigmoid" if sigmoid else "softmax",
            float32=True,
            normalize=bool(self.norm_topk_prob),
            scale=self.routed_scaling_factor,
            groups=groups,
            groups_per_token=groups_per_token,
        )


class DeepseekV3Config(DeepseekV2Config, frozen=True, kw_only=True):
    first_k_dense_replace: Count = 3
    n_shared_experts: Count | None = 1
    n_group: Count | None = 8
    topk_group: Count | None = 4
    norm_topk_prob: bool | None = True
    routed_scaling_factor: float = 2.5
    num_nextn_predict_layers: Count = 1

    def routing(self) -> Routing:
        self.require(topk_method=["noaux_tc"], scoring_func=["sigmoid"])
        return self._routing(sigmoid=True, grouped=True)


class DeepseekV32Config(DeepseekV3Config, frozen=True, kw_only=True):
    q_lora_rank: Size = 1536
    rope_interleave: Literal[True] = True
    index_n_heads: Size = 64
    index_head_dim: Size = 128
    index_topk: Size = 2048
    mlp_layer_types: tuple[Literal["dense", "sparse"], ...] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_every_layer("mlp_layer_types")
        if self.index_head_dim < self.qk_rope_head_dim:
            raise ValueError("index_head_dim is less than qk_rope_head_dim")

    def is_dense(self, layer: int) -> bool:
        kinds = self.mlp_layer_types
        return kinds[layer] == "dense" if kinds else super().is_dense(layer)


class DeepseekV2ForCausalLM(Decoder[DeepseekV2Config]):
    Config: ClassVar[type] = DeepseekV2Config
    has_mtp = True

    def build_layer(self, name: str, index: int) -> Module:
        config, partition = self.config, self.partition
        config.require(attention_bias=[False], mlp_bias=[False], moe_layer_freq=[1])
        attention = self.build_attention(
            f"{name}.self_attn",
            hidden=config.hidden_size,
            heads=config.num_attention_heads,
            query_rank=config.q_lora_rank,
            kv_rank=config.kv_lora_rank,
            key_size=config.qk_nope_head_dim,
            value_size=config.v_head_dim,
            scale=config.softmax_scale,
            interleaved=config.rope_interleave,
        )
        mlp: MLP | MoEBlock
        if config.is_dense(index):
            mlp = MLP(f"{name}.mlp", config.hidden_size, config.intermediate_size, partition)
        else:
            mlp = MoEBlock(
                f"{name}.mlp",
                partition,
                config.routing(),
                hidden=config.hidden_size,
                inner=config.moe_intermediate_size,
                shared_width=(config.n_shared_experts or 0) * config.moe_intermediate_size,
            )
        return LlamaLayer(name, config, attention, mlp)

    def build_attention(self, name: str, **sizes: Any) -> LatentAttention:
        return LatentAttention(name, self.partition, self.rotary, **sizes)


class DeepseekV3ForCausalLM(DeepseekV2ForCausalLM):
    Config = DeepseekV3Config


class DeepseekV32ForCausalLM(DeepseekV2ForCausalLM):
    Config = DeepseekV32Config
    config: DeepseekV32Config

    def build_attention(self, name: str, **sizes: Any) -> LatentAttention:
        config, partition, own = self.config, self.partition, f"{name}.indexer"
        index = IndexerSizes(
            config.hidden_size, config.q_lora_rank, config.index_n_heads, config.index_head_dim,
            config.index_topk,
        )  # fmt: skip
        indexer = Indexer(own, partition, index, TokenKeys(own, partition, index, self.rotary))
        return SparseLatentAttention(name, partition, self.rotary, indexer=indexer, **sizes)
