"""Nemotron-H: each layer is a single block, which is Mamba-2, attention, an MLP or experts.

Attention has no rotary embedding, and the MLP and the experts are down(relu(up(x)) ** 2).
"""

import re
from typing import Any, ClassVar

from torch import Tensor

from aserve.core.rope_config import Positive, Size
from aserve.kernels.activation.reference import SQUARED_RELU
from aserve.kernels.batch import Batch
from aserve.kernels.experts.reference import Routing
from aserve.layers.attention import Attention
from aserve.layers.mamba import Mamba2
from aserve.layers.mlp import MLP
from aserve.layers.module import Module
from aserve.layers.norm import NormConfig, ResidualNorm
from aserve.layers.recurrent import RecurrentSizes
from aserve.models.decoder import Decoder, DecoderConfig, MtpParts
from aserve.moe.block import MoEBlock

# Each kind of layer: its letter in `hybrid_override_pattern`, by its names in `layers_block_type`.
_LETTERS = {
    "mamba": "M", "linear_attention": "M", "attention": "*", "full_attention": "*",
    "mlp": "-", "moe": "E",
}  # fmt: skip


def _letters(kinds: tuple[str, ...] | None) -> str:
    return "".join(_LETTERS.get(kind, "?") for kind in kinds or ())


class NemotronHConfig(DecoderConfig, frozen=True, kw_only=True):
    layer_kinds: ClassVar[tuple[str, ...]] = tuple(_LETTERS)

    hybrid_override_pattern: str | None = None
    layers_block_type: tuple[str, ...] | None = None
    mtp_hybrid_override_pattern: str = "*E"
    mtp_layers_block_type: tuple[str, ...] | None = None
    layer_norm_epsilon: Positive = 1e-5
    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 128
    mlp_hidden_act: str = "relu2"
    mlp_bias: bool = False
    mamba_hidden_act: str = "silu"
    mamba_num_heads: Size = 128
    mamba_head_dim: Size = 64
    ssm_state_size: Size = 128
    n_groups: Size = 8
    conv_kernel: Size = 4
    use_conv_bias: bool = True
    use_bias: bool = False
    time_step_limit: Any = None
    n_routed_experts: Size = 8
    num_experts_per_tok: Size = 2
    moe_intermediate_size: Size = 7688
    moe_shared_expert_intermediate_size: Size = 7688
    moe_latent_size: Size | None = None
    routed_scaling_factor: Positive = 1.0
    n_group: Size = 1
    topk_group: Size = 1
    norm_topk_prob: bool = True

    def __post_init__(self) -> None:
        if (self.mlp_hidden_act, self.mamba_hidden_act) != ("relu2", "silu"):
            raise ValueError("only mlp_hidden_act=relu2 and mamba_hidden_act=silu are supported")
        if not self.pattern or set(self.pattern) - set(_LETTERS.values()):
            raise ValueError("its layers_block_type or hybrid_override_pattern is not understood")
        if self.mlp_bias and "E" in self.pattern:
            raise ValueError("mlp_bias is not supported with experts")

    @property
    def pattern(self) -> str:
        return _letters(self.layers_block_type) or self.hybrid_override_pattern or ""

    @property
    def norm(self) -> NormConfig:
        return NormConfig(self.layer_norm_epsilon)


class NemotronHLayer(Module):
    """x + block(norm(x))."""

    def __init__(
        self, name: str, config: NemotronHConfig, block: Mamba2 | Attention | MLP | MoEBlock
    ) -> None:
        self.norm = ResidualNorm(f"{name}.norm", config.hidden_size, *config.norm)
        self.block = block

    def __call__(
        self, x: Tensor, residual: Tensor | None, batch: Batch, needed: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        if isinstance(self.block, Mamba2 | Attention):
            normed, residual = self.norm(x, residual, self.block.takes)
            x = self.block(normed, batch)
            return (x, residual) if needed is None else (x[needed], residual[needed])
        if needed is not None:
            x, residual = x[needed], None if residual is None else residual[needed]
        normed, residual = self.norm(x, residual, self.block.takes)
        return self.block(normed), residual


class NemotronHForCausalLM(Decoder[NemotronHConfig]):
    Config = NemotronHConfig
    embedding_name = "backbone.embeddings"
    layers_name = "backbone.layers"
    norm_name = "backbone.norm_f"
    has_mtp = True

    def declared_name(self, stored: str) -> str:
        """Tools that save transformers' modules as they are write `model` for `backbone`."""
        return re.sub(r"^model\.", "backbone.", stored)

    def build_layer(self, name: str, index: int) -> Module:
        block = self._build_block(f"{name}.mixer", self.config.pattern[index])
        return NemotronHLayer(name, self.config, block)

    def build_mtp(self) -> MtpParts:
        config = self.config
        pattern = _letters(config.mtp_layers_block_type) or config.mtp_hybrid_override_pattern
        if not pattern or set(pattern) - set("*-E"):
            raise ValueError(f"draft layers of the pattern {pattern!r} are not supported")
        names = [f"mtp.layers.{index}" for index in range(len(pattern))]
        layers: list[Module] = [
            NemotronHLayer(name, config, self._build_block(f"{name}.mixer", kind))
            for name, kind in zip(names, pattern, strict=True)
        ]
        first, last = names[0], names[-1]
        around = f"{first}.enorm", f"{first}.hnorm", f"{first}.eh_proj", f"{last}.final_layernorm"
        return MtpParts(layers, *around)

    def _build_block(self, name: str, kind: str) -> Mamba2 | Attention | MLP | MoEBlock:
        config, partition, hidden = self.config, self.partition, self.config.hidden_size
        if kind == "M":
            sizes = RecurrentSizes(
                hidden=hidden,
                heads=config.mamba_num_heads,
                value=config.mamba_head_dim,
                groups=config.n_groups,
                key=config.ssm_state_size,
                taps=config.conv_kernel,
            )
            return Mamba2(
                name,
                partition,
                sizes,
                config.layer_norm_epsilon,
                bias=config.use_bias,
                conv_bias=config.use_conv_bias,
                step_limit=config.time_step_limit,
            )
        if kind == "*":
            return Attention(
                name, partition, None, *config.attention_sizes, head_size=config.head_size
            )
        if kind == "-":
            inner, bias = config.intermediate_size, config.mlp_bias
            return MLP(name, hidden, inner, partition, bias=bias, activation=SQUARED_RELU)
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
        return MoEBlock(
            name,
            partition,
            routing,
            hidden=hidden,
            inner=config.moe_intermediate_size,
            activation=SQUARED_RELU,
            shared_width=config.moe_shared_expert_intermediate_size,
            latent=config.moe_latent_size,
        )
