"""Linear layers. How each is sharded is in the rank's plan, not here."""

from torch import Tensor

from aserve.kernels.gemm.reference import GemmInput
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

    def __call__(self, x: GemmInput) -> Tensor:
        if self._plain:
            assert x.plain is not None
            return self._linear(x.plain, self._matrix.values, self._bias)
        return self._multiply(x, self._matrix, self._bias)


class GatedLinear(Linear):
    """The gate and up projections of a SwiGLU block."""

    def __init__(self, parts: Parts, gate: str, up: str) -> None:
        super().__init__(parts, gate, up)
        self._fused = parts.kernels.gated_linear if self._plain and self._bias is None else None
        self._silu_mul = parts.kernels.silu_mul

    def activated(self, x: GemmInput) -> Tensor:
        if self._fused is None:
            return self._silu_mul(self(x))
        assert x.plain is not None
        return self._fused(x.plain, self._matrix.values)


class UnpairedLinear(Linear):
    """Gives every rank the whole result, whether its weight is replicated or sharded."""

    def __init__(self, parts: Parts, name: str, *, wide: bool = False) -> None:
        super().__init__(parts, name, wide=wide)
        cut = parts.weights.cuts[f"{name}.weight"]
        self._gather = parts.group.gatherer(name, cut.shape[0]) if cut.spans else None

    def __call__(self, x: GemmInput) -> Tensor:
        own = Linear.__call__(self, x)
        return own if self._gather is None else self._gather(own)
