"""Linear layers. How each is sharded is in the rank's plan, not here."""

from torch import Tensor

from aserve.kernels.matrix import Rows
from aserve.layers.parts import Parts


class Linear:
    """Projections of the same input, named as in the checkpoint and fused into one product."""

    def __init__(self, parts: Parts, *names: str, wide: bool = False) -> None:
        """A `wide` one is never quantized."""
        matrices = parts.matrices
        matrix = matrices.plain(matrices.wide(*names)) if wide else matrices.fused(*names)
        biases = [f"{name}.bias" for name in names]
        self._bias = parts.weights.read(*biases) if biases[0] in parts.weights.cuts else None
        self._linear, self._multiply = parts.kernels.linear, parts.kernels.multiply
        self._plain = matrix.form == "plain"
        self._matrix = matrix.apply(parts.kernels.pack) if self._plain else matrix
        self.takes = {"fp8" if matrix.fp8_inputs else "plain"}

    def __call__(self, x: Rows) -> Tensor:
        if self._plain:
            assert x.plain is not None
            return self._linear(x.plain, self._matrix.values, self._bias)
        return self._multiply(x, self._matrix, self._bias)


class UnpairedLinear(Linear):
    """Gives every rank the whole result, whether its weight is replicated or sharded."""

    def __init__(self, parts: Parts, name: str, *, wide: bool = False) -> None:
        super().__init__(parts, name, wide=wide)
        cut = parts.weights.cuts[f"{name}.weight"]
        self._gather = parts.group.gatherer(name, cut.shape[0]) if cut.spans else None

    def __call__(self, x: Rows) -> Tensor:
        own = Linear.__call__(self, x)
        return own if self._gather is None else self._gather(own)
