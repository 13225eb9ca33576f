"""Llama's decoder layer. Mistral, Qwen and Granite differ only in what their config says."""

from torch import Tensor

from aserve.kernels.batch import Batch
from aserve.layers.attention import Attention
from aserve.layers.mlp import GatedMLP
from aserve.layers.norm import AddNorm
from aserve.layers.parts import Parts
from aserve.moe.block import ExpertBlock


class LlamaLayer:
    def __init__(self, parts: Parts, index: int) -> None:
        name = f"model.layers.{index}"
        self._attention_norm = AddNorm(parts, f"{name}.input_layernorm")
        self.attention = Attention(parts, f"{name}.self_attn", parts.config.windows[index])
        self._mlp_norm = AddNorm(parts, f"{name}.post_attention_layernorm")
        self._mlp: GatedMLP | ExpertBlock
        if parts.config.experts is None:
            self._mlp = GatedMLP(parts, f"{name}.mlp")
        else:
            self._mlp = ExpertBlock(parts, f"{name}.block_sparse_moe")
        self._damping = parts.config.residual_multiplier

    def __call__(self, x: Tensor, residual: Tensor | None, batch: Batch) -> tuple[Tensor, Tensor]:
        """The layer's output is the sum of the two: the next norm adds them, over all ranks."""
        x, residual = self._attention_norm(x, residual)
        x, residual = self._mlp_norm(self._damp(self.attention(x, batch)), residual)
        return self._damp(self._mlp(x)), residual

    def _damp(self, x: Tensor) -> Tensor:
        return x if self._damping == 1 else x * self._damping
