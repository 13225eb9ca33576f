"""What a runner needs of the pipeline around it."""

from typing import Protocol

from torch import Tensor


class StageLink(Protocol):
    """Moves [tokens, hidden] activations, in the order of the device's stream."""

    def receive(self, tensor: Tensor, /) -> None: ...

    def send(self, tensor: Tensor, /) -> None:
        """The next step overwrites `tensor`."""
