"""The SwiGLU feed-forward block: down(silu(gate(x)) * up(x))."""

from torch import Tensor

from aserve.kernels.gemm.reference import GemmInput
from aserve.layers.linear import GateUpLinear, RowParallelLinear
from aserve.layers.loader import Loader
from aserve.layers.module import Module
from aserve.layers.partition import Partition


class GatedMLP(Module):
    def __init__(
        self, name: str, hidden: int, inner: int, partition: Partition, *, bias: bool = False
    ) -> None:
        own = partition.intermediate(inner)
        halves = {f"{name}.gate_proj": (inner, own), f"{name}.up_proj": (inner, own)}
        self._gate_up = GateUpLinear(hidden, halves, bias=bias)
        self._down = RowParallelLinear(f"{name}.down_proj", inner, own, hidden, bias=bias)

    def load(self, loader: Loader) -> None:
        super().load(loader)
        self._kernels = loader.kernels
        self.takes = self._gate_up.takes

    def __call__(self, x: GemmInput) -> Tensor:
        if self._down.takes == "fp8":
            return self._down(GemmInput(None, *self._kernels.silu_mul_fp8(self._gate_up(x))))
        return self._down(GemmInput(self._gate_up.swiglu(x)))
