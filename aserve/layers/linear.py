"""Linear layers. How each is sharded is in the rank's plan, not here."""

from torch import Tensor

from aserve.layers.parts import Parts


class Linear:
    """Projections of the same input, named as in the checkpoint and fused into one product."""

    def __init__(self, parts: Parts, *names: str) -> None:
        self._linear = parts.kernels.linear
        self._weight = parts.weights.read(*(f"{name}.weight" for name in names))
        biases = [f"{name}.bias" for name in names]
        self._bias = parts.weights.read(*biases) if biases[0] in parts.weights.cuts else None

    def __call__(self, x: Tensor) -> Tensor:
        return self._linear(x, self._weight, self._bias)


class UnpairedLinear:
    """Gives every rank the whole result, whether its weight is replicated or sharded."""

    def __init__(self, parts: Parts, name: str) -> None:
        cut = parts.weights.cuts[f"{name}.weight"]
        self._linear = Linear(parts, name)
        self._gather = parts.group.gatherer(name, cut.shape[0]) if cut.spans else None

    def __call__(self, x: Tensor) -> Tensor:
        return self._linear(x) if self._gather is None else self._gather(self._linear(x))
