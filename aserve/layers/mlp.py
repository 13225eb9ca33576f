"""The feed-forward block: down(silu(gate(x)) * up(x)), or the same with another activation."""

from torch import Tensor

from aserve.core.sharding import shifted
from aserve.kernels.activation.reference import SWIGLU, Activation
from aserve.kernels.gemm.reference import GemmInput
from aserve.layers.linear import ActivatedLinear, Linear, Outputs, RowParallelLinear
from aserve.layers.loader import Loader
from aserve.layers.module import Module
from aserve.layers.partition import Partition


def usual_projections(activation: Activation) -> tuple[str, ...]:
    return ("gate_proj", "up_proj", "down_proj") if activation.gated else ("up_proj", "down_proj")


class MLP(Module):
    def __init__(
        self,
        name: str,
        hidden: int,
        inner: int,
        partition: Partition,
        *,
        bias: bool = False,
        activation: Activation = SWIGLU,
        projections: tuple[str, ...] = (),  # unusual names; gate and up may be one tensor
    ) -> None:
        own = partition.intermediate(inner)
        *firsts, down = (f"{name}.{each}" for each in projections or usual_projections(activation))
        outputs = [Outputs(first, inner, (own,)) for first in firsts]
        if activation.gated and len(firsts) == 1:
            outputs = [Outputs(firsts[0], 2 * inner, (own, shifted(own, inner)))]
        self._activation = activation
        self._up = ActivatedLinear(hidden, outputs, bias=bias)
        self._down = RowParallelLinear(down, inner, own, hidden, bias=bias)

    def load(self, loader: Loader) -> None:
        super().load(loader)
        self._kernels = loader.kernels
        self.takes = self._up.takes

    @property
    def first_linear(self) -> Linear:
        return self._up

    def __call__(self, x: GemmInput) -> Tensor:
        if self._down.takes == "fp8" and not self._up.activates_few(x.rows):
            fp8, scales = self._kernels.activate_fp8(self._up(x), self._activation)
            return self._down(GemmInput(None, fp8, scales))
        return self._down(GemmInput(self._up.activated(x, self._activation)))
