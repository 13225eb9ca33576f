"""Linear layers. Projections of the same input are fused into one product."""

from torch import Tensor

from aserve.layers.parts import Parts


class Linear:
    def __init__(self, parts: Parts, outputs: dict[str, int], inputs: int, *, bias: bool) -> None:
        """`outputs` gives each projection's name in the checkpoint, and its width."""
        self._linear = parts.kernels.linear
        stack = parts.weights.stack
        self._weight = stack([(f"{name}.weight", (n, inputs)) for name, n in outputs.items()])
        biases = [(f"{name}.bias", (n,)) for name, n in outputs.items()]
        self._bias = stack(biases) if bias else None

    def __call__(self, x: Tensor) -> Tensor:
        return self._linear(x, self._weight, self._bias)
