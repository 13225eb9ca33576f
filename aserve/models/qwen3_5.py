"""Qwen3.5 and Qwen3-Next: Llama's layer, with Gated DeltaNet in place of most of its attention.

Attention has an output gate and rotates a part of each head. Norms multiply by 1 + weight.
"""

from typing import ClassVar

from aserve.core.rope_config import Count, Share, Size
from aserve.kernels.experts.reference import Routing
from aserve.layers.attention import Attention
from aserve.layers.deltanet import GatedDeltaNet
from aserve.layers.mlp import MLP
from aserve.layers.module import Module
from aserve.layers.recurrent import RecurrentSizes
from aserve.models.decoder import Decoder, DecoderConfig, MtpParts
from aserve.models.llama import LlamaLayer
from aserve.moe.block import MoEBlock


class Qwen35Config(DecoderConfig, frozen=True, kw_only=True):
    layer_kinds: ClassVar[tuple[str, ...]] = ("full_attention", "linear_attention")
    partial_rotary: ClassVar[bool] = True
    norms_add_one: ClassVar[bool] = True

    head_dim: Size | None = 256
    partial_rotary_factor: Share | None = 0.25
    attention_bias: bool = False
    num_nextn_predict_layers: Count = 1  # Qwen3-Next has the layer, and no key for it
    full_attention_interval: Size = 4  # where there are no `layer_types`
    linear_num_key_heads: Size = 16
    linear_num_value_heads: Size = 32
    linear_key_head_dim: Size = 128
    linear_value_head_dim: Size = 128
    linear_conv_kernel_dim: Size = 4

    def attends(self, layer: int) -> bool:
        if self.layer_types:
            return self.layer_types[layer] == "full_attention"
        return (layer + 1) % self.full_attention_interval == 0


class Qwen35MoeConfig(Qwen35Config, frozen=True, kw_only=True):
    intermediate_size: Size = 5632  # only Qwen3-Next can have dense layers, and needs the rest
    num_experts: Size
    num_experts_per_tok: Size
    moe_intermediate_size: Size
    shared_expert_intermediate_size: Size
    norm_topk_prob: bool = True
    decoder_sparse_step: Size = 1
    mlp_only_layers: tuple[int, ...] | None = None


class Qwen3_5ForCausalLM(Decoder[Qwen35Config]):
    Config: ClassVar[type] = Qwen35Config
    has_mtp = True
    projections_by_group = False

    def build_layer(self, name: str, index: int) -> Module:
        config = self.config
        mixer = self.build_attention(name) if config.attends(index) else self.build_deltanet(name)
        return LlamaLayer(name, config, mixer, self.build_mlp(f"{name}.mlp", index))

    def build_mtp(self) -> MtpParts:
        name, last = "mtp.layers.0", self.config.num_hidden_layers - 1
        layer = LlamaLayer(
            name, self.config, self.build_attention(name), self.build_mlp(f"{name}.mlp", last)
        )
        norms = "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden"
        return MtpParts([layer], *norms, "mtp.fc", "mtp.norm")

    def build_attention(self, layer: str) -> Attention:
        config = self.config
        return Attention(
            f"{layer}.self_attn",
            self.partition,
            self.rotary,
            *config.attention_sizes,
            head_size=config.head_size,
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
            qk_norm=config.norm,
            output_gate=True,
        )

    def build_deltanet(self, layer: str) -> GatedDeltaNet:
        config = self.config
        sizes = RecurrentSizes(
            hidden=config.hidden_size,
            heads=config.linear_num_value_heads,
            value=config.linear_value_head_dim,
            groups=config.linear_num_key_heads,
            key=config.linear_key_head_dim,
            taps=config.linear_conv_kernel_dim,
        )
        name, eps = f"{layer}.linear_attn", config.rms_norm_eps
        return GatedDeltaNet(name, self.partition, sizes, eps, by_group=self.projections_by_group)

    def build_mlp(self, name: str, index: int) -> MLP | MoEBlock:
        return MLP(name, self.config.hidden_size, self.config.intermediate_size, self.partition)


class Qwen3_5MoeForCausalLM(Qwen3_5ForCausalLM):
    Config = Qwen35MoeConfig
    config: Qwen35MoeConfig

    def build_mlp(self, name: str, index: int) -> MLP | MoEBlock:
        config, hidden = self.config, self.config.hidden_size
        if index in (config.mlp_only_layers or ()) or (index + 1) % config.decoder_sparse_step:
            return super().build_mlp(name, index)
        count, per_token = config.num_experts, config.num_experts_per_tok
        shared = config.shared_expert_intermediate_size
        return MoEBlock(
            name,
            self.partition,
            Routing(count=count, per_token=per_token, normalize=config.norm_topk_prob),
            hidden=hidden,
            inner=config.moe_intermediate_size,
            shared_mlp=MLP(f"{name}.shared_expert", hidden, shared, self.partition),
            shared_gate=f"{name}.shared_expert_gate",
        )


class Qwen3NextForCausalLM(Qwen3_5MoeForCausalLM):
    projections_by_group = True
