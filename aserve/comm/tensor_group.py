"""What layers ask of the ranks that share their tensors. This is the group of one."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from torch import Tensor

from aserve.kernels.norm.reference import Norm, Normed
from aserve.kernels.suite import Kernels

FusedNorm = Callable[[Tensor, Tensor, Norm], Normed]


class TensorGroup:
    """A `site` is the name of the module that issues a collective."""

    def __init__(self, kernels: Kernels) -> None:
        self.path: dict[str, str] = {}
        self._kernels = kernels

    def reduce(self, x: Tensor, site: str) -> Tensor:
        """The sum over the ranks, with the same bits on each. It may overwrite `x`."""
        return x

    def fused_norm(self, site: str) -> FusedNorm:
        """A function like the kernel `add_norm`, which first sums its input over the ranks."""
        return self._kernels.add_norm

    def gatherer(self, site: str, width: int) -> Callable[[Tensor], Tensor]:
        """A function that joins the ranks' columns into `width` of them."""
        return lambda x: x

    def broadcast(self, x: Tensor) -> None:
        """Overwrite `x` with the first rank's."""

    def checked(self) -> AbstractContextManager[None]:
        """Within this, one whole step runs, and its collectives are held to the plan."""
        return nullcontext()

    def watch(self) -> Callable[[], None] | None:
        """A check to make once the work queued so far is done. It raises if a peer was missed."""
        return None

    def close(self) -> None:
        pass
