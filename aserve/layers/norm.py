"""The norm at the start of each block, which also adds the block before it to the residual."""

from torch import Tensor

from aserve.layers.parts import Parts


class AddNorm:
    def __init__(self, parts: Parts, name: str) -> None:
        self._add_norm = parts.kernels.add_norm
        self._weight = parts.weights.read(f"{name}.weight", parts.config.hidden_size)
        self._eps = parts.config.rms_norm_eps

    def __call__(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        return self._add_norm(x, residual, self._weight, self._eps)
