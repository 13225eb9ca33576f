"""The SwiGLU feed-forward block."""

from torch import Tensor

from aserve.layers.linear import Linear
from aserve.layers.parts import Parts


class GatedMLP:
    def __init__(self, parts: Parts, name: str) -> None:
        self._gate_up = Linear(parts, f"{name}.gate_proj", f"{name}.up_proj")
        self._down = Linear(parts, f"{name}.down_proj")
        self._silu_mul = parts.kernels.silu_mul

    def __call__(self, x: Tensor) -> Tensor:
        return self._down(self._silu_mul(self._gate_up(x)))
