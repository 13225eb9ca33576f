"""The norm at the start of each block, which also adds the block before it to the residual."""

from typing import Literal

from torch import Tensor

from aserve.kernels.gemm.reference import GemmInput
from aserve.kernels.norm.reference import Norm
from aserve.layers.parts import Parts


class AddNorm:
    def __init__(self, parts: Parts, name: str, forms: set[str]) -> None:
        """`forms` are those in which the next block takes its input."""
        self._add_norm = parts.kernels.add_norm
        self._reduce_add_norm = parts.group.normer(name)
        self._norm = read_norm(parts, name, parts.config.rms_norm_eps, forms)

    def __call__(self, x: Tensor, residual: Tensor | None) -> tuple[GemmInput, Tensor]:
        """Beside a residual, `x` is this rank's term of a sum. Without one it is whole."""
        if residual is None:
            out = self._add_norm(x, None, self._norm)
        else:
            out = self._reduce_add_norm(x, residual, self._norm)
        return GemmInput(out.plain, out.fp8, out.scales), out.total


def read_norm(parts: Parts, name: str, eps: float, forms: set[str]) -> Norm:
    output: Literal["plain", "fp8", "both"] = "fp8" if "fp8" in forms else "plain"
    return Norm(parts.weights.read(f"{name}.weight"), eps, "both" if len(forms) > 1 else output)
