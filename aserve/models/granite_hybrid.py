"""Granite 4: Granite's layer with Mamba-2 or attention, and a shared MLP beside any experts."""

from typing import Annotated, Any, ClassVar

from msgspec import Meta

from aserve.core.rope_config import Size
from aserve.kernels.experts.reference import Routing
from aserve.layers.attention import Attention
from aserve.layers.mamba import Mamba2
from aserve.layers.mlp import MLP
from aserve.layers.module import Module
from aserve.layers.recurrent import RecurrentSizes
from aserve.models.granite import GRANITE_EXPERTS, GraniteConfig, GraniteForCausalLM
from aserve.models.llama import LlamaLayer
from aserve.moe.block import MoEBlock

_ATTENTION, _MAMBA = ("full_attention", "attention"), ("linear_attention", "mamba")


class GraniteHybridConfig(GraniteConfig, frozen=True, kw_only=True):
    layer_kinds: ClassVar[tuple[str, ...]] = _ATTENTION + _MAMBA

    position_embedding_type: str | None = None  # any but "rope" means none
    shared_intermediate_size: Size = 1024
    num_local_experts: Annotated[int, Meta(ge=0)] = 8
    num_experts_per_tok: int = 2
    mamba_n_heads: Size = 128
    mamba_expand: Size = 2
    mamba_n_groups: Size = 1
    mamba_d_state: Size = 256
    mamba_d_conv: Size = 4
    mamba_conv_bias: bool = True
    mamba_proj_bias: bool = False
    time_step_limit: Any = None


class GraniteMoeHybridForCausalLM(GraniteForCausalLM):
    Config = GraniteHybridConfig
    config: GraniteHybridConfig

    def build_layer(self, name: str, index: int) -> Module:
        config = self.config
        attends = config.layer_types and config.layer_types[index] in _ATTENTION
        mixer = self._build_attention(name) if attends else self._build_mamba(name)
        return LlamaLayer(name, config, mixer, self.build_mlp(name), config.residual_multiplier)

    def build_mlp(self, layer: str) -> MLP | MoEBlock:
        config, hidden = self.config, self.config.hidden_size
        shared = MLP(
            f"{layer}.shared_mlp",
            hidden,
            config.shared_intermediate_size,
            self.partition,
            projections=("input_linear", "output_linear"),
        )
        if not config.num_local_experts:
            return shared
        return MoEBlock(
            f"{layer}.block_sparse_moe",
            self.partition,
            Routing(count=config.num_local_experts, per_token=config.num_experts_per_tok),
            hidden=hidden,
            inner=config.intermediate_size,
            names=GRANITE_EXPERTS,
            shared_mlp=shared,
        )

    def _build_attention(self, layer: str) -> Attention:
        config = self.config
        return Attention(
            f"{layer}.self_attn",
            self.partition,
            self.rotary if config.position_embedding_type == "rope" else None,
            *config.attention_sizes,
            head_size=config.head_size,
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
            scale=config.attention_multiplier,
        )

    def _build_mamba(self, layer: str) -> Mamba2:
        config = self.config
        sizes = RecurrentSizes(
            hidden=config.hidden_size,
            heads=config.mamba_n_heads,
            value=config.mamba_expand * config.hidden_size // config.mamba_n_heads,
            groups=config.mamba_n_groups,
            key=config.mamba_d_state,
            taps=config.mamba_d_conv,
        )
        return Mamba2(
            f"{layer}.mamba",
            self.partition,
            sizes,
            config.rms_norm_eps,
            bias=config.mamba_proj_bias,
            conv_bias=config.mamba_conv_bias,
            step_limit=config.time_step_limit,
        )
