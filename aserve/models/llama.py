"""Llama's decoder layer. Mistral, Qwen2 and Qwen3 differ only in what their config says."""

from torch import Tensor

from aserve.kernels.batch import Batch
from aserve.layers.attention import Attention
from aserve.layers.mlp import GatedMLP
from aserve.layers.norm import AddNorm
from aserve.layers.parts import Parts


class LlamaLayer:
    def __init__(self, parts: Parts, index: int) -> None:
        name = f"model.layers.{index}"
        self._attention_norm = AddNorm(parts, f"{name}.input_layernorm")
        self.attention = Attention(parts, f"{name}.self_attn", parts.config.windows[index])
        self._mlp_norm = AddNorm(parts, f"{name}.post_attention_layernorm")
        self._mlp = GatedMLP(parts, f"{name}.mlp")

    def __call__(self, x: Tensor, residual: Tensor | None, batch: Batch) -> tuple[Tensor, Tensor]:
        """The layer's output is the sum of the two: the next norm does the adding."""
        x, residual = self._attention_norm(x, residual)
        x, residual = self._mlp_norm(self.attention(x, batch), residual)
        return self._mlp(x), residual
