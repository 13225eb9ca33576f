"""The norm at the start of each block, which also adds the block before it to the residual."""

from torch import Tensor

from aserve.kernels.norm import Norm
from aserve.layers.parts import Parts


class AddNorm:
    def __init__(self, parts: Parts, name: str) -> None:
        self._add_norm = parts.kernels.add_norm
        self._reduce_add_norm = parts.group.normer(name)
        self._norm = Norm(parts.weights.read(f"{name}.weight"), parts.config.rms_norm_eps)

    def __call__(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        """Beside a residual, `x` is this rank's term of a sum. Without one it is whole."""
        if residual is None:
            out = self._add_norm(x, None, self._norm)
        else:
            out = self._reduce_add_norm(x, residual, self._norm)
        assert out.plain is not None
        return out.plain, out.total
