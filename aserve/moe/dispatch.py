"""Expert parallelism: a rank sends its slice of the tokens to the experts, and gets their sums.

Every message has a line for each token of the slice, taken or not. So its size follows from the
step's alone: no rank waits for counts, and graphs can replay it.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from aserve.comm.tensor_group import TensorGroup
from aserve.core.rank_plan import ExpertShare
from aserve.kernels.experts import Choices


class Dispatcher:
    def __init__(self, group: TensorGroup, name: str, share: ExpertShare) -> None:
        self._group, self._name, self._share = group, name, share

    def dispatch(self, x: Tensor, choices: Choices) -> tuple[Tensor, Choices]:
        """The tokens of all the peers, and which of this rank's experts each one takes."""
        own, length = self._slice(len(x))
        x, experts, shares = x[own], choices.experts[own], choices.shares[own]
        messages = []
        for held in self._share.spread:
            there = (experts >= held.start) & (experts < held.stop)
            numbers = torch.where(there, experts - held.start + 1, 0)  # padding is no choice
            messages.append(torch.cat([p.view(torch.uint8) for p in (x, numbers, shares)], dim=1))
        sent = F.pad(torch.stack(messages), (0, 0, 0, length - len(x)))
        received = self._exchange(sent, "dispatch", x.shape[1]).flatten(0, 1)
        widths = [part.shape[1] * part.element_size() for part in (x, experts, shares)]
        rows, numbers, shares = (part.contiguous() for part in received.split(widths, dim=1))
        choices = Choices(numbers.view(torch.int32) - 1, shares.view(torch.float32))
        return rows.view(x.dtype), choices

    def combine(self, mixed: Tensor, tokens: int) -> Tensor:
        """Zeros outside this rank's slice: the all-reduce that follows puts the slices together."""
        own, length = self._slice(tokens)
        width = mixed.shape[1]
        terms = self._exchange(mixed.view(-1, length, width), "combine", width)
        return F.pad(terms.sum(0)[: own.stop - own.start], (0, 0, own.start, tokens - own.stop))

    def _slice(self, tokens: int) -> tuple[slice, int]:
        """This rank's tokens, which may be none, and how many any rank has at most."""
        length = -(-tokens // len(self._share.peers))
        start = self._share.place * length
        return slice(min(start, tokens), min(start + length, tokens)), length

    def _exchange(self, parts: Tensor, phase: str, width: int) -> Tensor:
        return self._group.exchange(parts, self._share.peers, f"{self._name} {phase}", width)
