"""The SwiGLU feed-forward block."""

from torch import Tensor

from aserve.kernels.gemm.reference import GemmInput
from aserve.layers.linear import GatedLinear, Linear
from aserve.layers.parts import Parts


class GatedMLP:
    def __init__(self, parts: Parts, name: str) -> None:
        self._gate_up = GatedLinear(parts, f"{name}.gate_proj", f"{name}.up_proj")
        self._down = Linear(parts, f"{name}.down_proj")
        self._kernels = parts.kernels
        self.takes = self._gate_up.takes

    def __call__(self, x: GemmInput) -> Tensor:
        if "fp8" in self._down.takes:
            return self._down(GemmInput(None, *self._kernels.silu_mul_fp8(self._gate_up(x))))
        return self._down(GemmInput(self._gate_up.activated(x)))
