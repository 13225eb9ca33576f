"""Expert parallelism: a rank sends its slice of the tokens to the experts, and gets their sums.

Every message has a row for each token of the slice, whether or not the token chose an expert on the
receiving rank. Its size therefore depends only on the step's size: no rank has to wait for counts,
and a CUDA graph can replay the exchange.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from aserve.comm.tensor_group import TensorGroup
from aserve.core.collective import Collective
from aserve.kernels.experts.reference import Choices
from aserve.kernels.gemm.reference import GemmInput
from aserve.moe.share import ExpertShare

Experts = Callable[[GemmInput, Choices], Tensor]


class Dispatcher:
    """Results are zero outside the rank's slice: the all-reduce that follows joins the slices."""

    def __init__(self, group: TensorGroup, name: str, share: ExpertShare) -> None:
        self._group, self._name, self._share = group, name, share

    def by_all_to_all(self, x: Tensor, choices: Choices, experts: Experts) -> Tensor:
        """Exchange tokens and results around `experts`, which runs this rank's experts."""
        rows, (chosen, shares) = self._own(x, choices)
        messages = []
        for held in self._share.spread:
            there = torch.where(
                (chosen >= held.start) & (chosen < held.stop), chosen - held.start, -1
            )
            messages.append(torch.cat([p.view(torch.uint8) for p in (rows, there, shares)], dim=1))
        self._announce("dispatch", x)
        received = self._group.exchange(torch.stack(messages), self._share.peers).flatten(0, 1)
        forms = rows, chosen, shares
        parts = received.split([form[0].nbytes for form in forms], dim=1)
        theirs = [p.contiguous().view(form.dtype) for p, form in zip(parts, forms, strict=True)]
        mixed = experts(GemmInput(theirs[0]), Choices(*theirs[1:]))
        self._announce("combine", x)
        terms = self._group.exchange(mixed.view(-1, *rows.shape), self._share.peers)
        return self._placed(terms.sum(0), len(x))

    def through_mega(self, x: Tensor, choices: Choices, experts: Experts) -> Tensor:
        """`experts` is the Mega MoE kernel, which reaches every rank's experts by itself."""
        rows, choices = self._own(x, choices)
        self._announce("dispatch", x)
        self._announce("combine", x)
        return self._placed(experts(GemmInput(rows), choices), len(x))

    def _own(self, x: Tensor, choices: Choices) -> tuple[Tensor, Choices]:
        """This rank's tokens, which may be none, padded with some that choose no expert."""
        own, length = self._slice(len(x))
        padding = (0, 0, 0, length - (own.stop - own.start))
        rows, shares = F.pad(x[own], padding), F.pad(choices.shares[own], padding)
        return rows, Choices(F.pad(choices.experts[own], padding, value=-1), shares)

    def _placed(self, mixed: Tensor, tokens: int) -> Tensor:
        own, _ = self._slice(tokens)
        return F.pad(mixed[: own.stop - own.start], (0, 0, own.start, tokens - own.stop))

    def _slice(self, tokens: int) -> tuple[slice, int]:
        length = -(-tokens // len(self._share.peers))
        start = self._share.ep_rank * length
        return slice(min(start, tokens), min(start + length, tokens)), length

    def _announce(self, phase: str, x: Tensor) -> None:
        self._group.announce(Collective("all-to-all", f"{self._name} {phase}", x.shape[1]))
