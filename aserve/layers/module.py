"""The base of every part of a model.

A module has two phases. Its constructor only declares which slices of which checkpoint tensors it
needs, so a whole model is built with no memory and no weight files. `load` then reads them. The
sharding plan, the loader and the start-up check of collectives all walk this one tree.

It is not `torch.nn.Module` on the meta device, because the tensors behind a linear (their number,
shapes and types) are unknown until the checkpoint shows which weight format it is stored in.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from aserve.core.collective import Collective
from aserve.core.sharding import Shard

if TYPE_CHECKING:
    from aserve.layers.linear import Linear
    from aserve.layers.loader import Loader

M = TypeVar("M")


class Weight(NamedTuple):
    """A tensor of the checkpoint, and this rank's part of it."""

    name: str
    shard: Shard
    quantizable: bool = False  # whether it may stay in a quantized format on the device

    @property
    def stem(self) -> str:
        """The name without `.weight`."""
        return self.name.rpartition(".")[0]

    def companion(self, suffix: str) -> str:
        """The name of a tensor such as `weight_scale`, which a quantization tool adds to this."""
        # A stack of experts may be a bare parameter, with no module of its own to hold the rest.
        return f"{self.stem}.{suffix}" if self.name.endswith(".weight") else f"{self.name}_{suffix}"

    @property
    def routed(self) -> bool:
        """Whether this is a routed expert's matrix, or a stack of those."""
        return self.shard.stack is not None or ".experts." in self.name


class Module:
    """Attributes that are modules, or lists of them, are children. Assign them in running order.

    A method named `uncompiled` is kept out of torch.compile, for code that reads the `Batch`.
    """

    @property
    def first_linear(self) -> "Linear | None":
        """Of a block: a linear that runs before anything else reads the block's input."""
        return None

    def children(self) -> Iterator["Module"]:
        for value in vars(self).values():
            for each in value if isinstance(value, list) else [value]:
                if isinstance(each, Module):
                    yield each

    def find(self, kind: type[M]) -> Iterator[M]:
        """Every module of this kind in the tree, in running order."""
        if isinstance(self, kind):
            yield self
        for child in self.children():
            yield from child.find(kind)

    def weights(self) -> Iterator[Weight]:
        for child in self.children():
            yield from child.weights()

    def collectives(self) -> Iterator[Collective]:
        """Those that a forward pass issues under tensor parallelism, in order."""
        for child in self.children():
            yield from child.collectives()

    def active_parameters(self) -> float:
        """How many of this rank's weights one token is multiplied by."""
        if children := list(self.children()):
            return sum(child.active_parameters() for child in children)
        return sum(weight.shard.numel for weight in self.weights())

    def load(self, loader: "Loader") -> None:
        for child in self.children():
            child.load(loader)
