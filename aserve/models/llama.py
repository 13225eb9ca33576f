"""Llama's decoder layer. The other families differ only in the blocks that their config names."""

from torch import Tensor

from aserve.kernels.batch import Batch
from aserve.layers.attention import Attention
from aserve.layers.latent_attention import LatentAttention
from aserve.layers.mlp import GatedMLP
from aserve.layers.norm import AddNorm
from aserve.layers.parts import Parts
from aserve.moe.block import ExpertBlock


class LlamaLayer:
    def __init__(self, parts: Parts, index: int) -> None:
        config, name = parts.config, f"model.layers.{index}"
        self.attention: Attention | LatentAttention
        if config.latent is None:
            self.attention = Attention(parts, f"{name}.self_attn", config.windows[index])
        else:
            self.attention = LatentAttention(parts, f"{name}.self_attn", config.latent)
        self.mlp: GatedMLP | ExpertBlock
        if (rule := config.experts) and parts.experts and index in rule.layers:
            self.mlp = ExpertBlock(parts, f"{name}.{rule.block}", rule, parts.experts)
        else:
            self.mlp = GatedMLP(parts, f"{name}.mlp")
        self._attention_norm = AddNorm(parts, f"{name}.input_layernorm", self.attention.takes)
        self._mlp_norm = AddNorm(parts, f"{name}.post_attention_layernorm", self.mlp.takes)
        self._damping = config.residual_multiplier

    def __call__(
        self, x: Tensor, residual: Tensor | None, batch: Batch, kept: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The layer's output is the sum of the two: the next norm adds them, over all ranks."""
        rows, residual = self._attention_norm(x, residual)
        x = self._damp(self.attention(rows, batch))
        if kept is not None:
            x, residual = x[kept], residual[kept]
        rows, residual = self._mlp_norm(x, residual)
        return self._damp(self.mlp(rows)), residual

    def _damp(self, x: Tensor) -> Tensor:
        return x if self._damping == 1 else x * self._damping
