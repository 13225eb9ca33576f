"""Expert parallelism: a rank sends its slice of the tokens to the experts, and gets their sums."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from aserve.comm.expert_group import ExpertParallelGroup
from aserve.core.collective import Collective
from aserve.kernels.experts.reference import Choices, Routing
from aserve.kernels.gemm.reference import GemmInput
from aserve.moe.share import ExpertShare

Experts = Callable[[GemmInput, Choices], Tensor]  # runs this rank's experts


class Dispatch(ABC):
    """One serves all of a rank's MoE blocks."""

    description: str  # for the status
    equal_slices = False  # whether every rank's slice must have as many rows, padding included

    def __init__(self, group: ExpertParallelGroup, share: ExpertShare) -> None:
        self._group, self._share = group, share
        # For data-parallel groups, whose steps differ in size: the tokens to pad every group's to,
        # and on the device, by token, whether it is padding and so must reach no expert.
        self.least_tokens = 0
        self.padding: Tensor | None = None

    def __call__(self, site: str, x: Tensor, choices: Choices, experts: Experts) -> Tensor:
        """The result is zero outside the rank's slice: the all-reduce that follows joins them."""
        for phase in "dispatch", "combine":
            self._group.announce(Collective("all-to-all", f"{site} {phase}", x.shape[1]))
        (chosen, shares), tokens, share = choices, len(x), self._share
        if self.padding is not None:
            chosen = chosen.masked_fill(self.padding[:tokens, None], -1)
        length = share.slice_length(max(tokens, self.least_tokens))
        if share.senders == 1 and length == tokens:
            return self.exchange(x, Choices(chosen, shares), experts)
        start = min(share.ep_rank % share.senders * length, tokens)
        stop = min(start + length, tokens)  # a slice may have no token at all

        def own(rows: Tensor, filler: int = 0) -> Tensor:
            return F.pad(rows[start:stop], (0, 0, 0, length - (stop - start)), value=filler)

        mixed = self.exchange(own(x), Choices(own(chosen, -1), own(shares)), experts)
        return F.pad(mixed[: stop - start], (0, 0, start, tokens - stop))

    @abstractmethod
    def exchange(self, rows: Tensor, choices: Choices, experts: Experts) -> Tensor:
        """Each row's weighted sum over the experts that it chose, wherever they are."""

    def watch(self) -> Callable[[], None] | None:
        """A check to make once the work queued so far is done. It raises if a peer was missed."""
        return None


class VariableAllToAll(Dispatch):
    """The host reads the choices to size the messages, which only the CPU can afford."""

    description = "all-to-all of variable size: a token goes only to the ranks of its experts"

    def exchange(self, rows: Tensor, choices: Choices, experts: Experts) -> Tensor:
        group, spread = self._group, self._share.spread
        local = torch.stack([_numbered_within(held, choices.experts) for held in spread])
        peers, tokens = (local >= 0).any(-1).nonzero().unbind(1)  # in the order of the peers
        counts = peers.bincount(minlength=len(spread))
        sent, received = counts.tolist(), group.exchange_evenly(counts).tolist()
        parts = rows[tokens], local[peers, tokens], choices.shares[tokens]
        mixed = _run(experts, group.exchange(_pack(parts), sent, received), parts)
        terms = group.exchange(mixed, received, sent).float()
        return terms.new_zeros(rows.shape).index_add_(0, tokens, terms).to(rows.dtype)


class FixedAllToAll(Dispatch):
    """Sizes depend on no choice, so no rank waits for counts and a CUDA graph can replay it."""

    description = "all-to-all of fixed size: every token goes to every rank"
    equal_slices = True

    def exchange(self, rows: Tensor, choices: Choices, experts: Experts) -> Tensor:
        chosen, shares = choices
        messages = [
            _pack((rows, _numbered_within(held, chosen), shares)) for held in self._share.spread
        ]
        received = self._group.exchange_evenly(torch.stack(messages)).flatten(0, 1)
        mixed = _run(experts, received, (rows, chosen, shares))
        return self._group.exchange_evenly(mixed.view(-1, *rows.shape)).sum(0)


class MegaDispatch(Dispatch):
    """`experts` is the Mega MoE kernel, which reaches every rank's experts by itself."""

    description = "mega: a token goes through peer memory to each of its experts"

    def exchange(self, rows: Tensor, choices: Choices, experts: Experts) -> Tensor:
        return experts(GemmInput(rows), choices)


def random_trial(
    form: Tensor, routing: Routing, share: ExpertShare, device: torch.device
) -> tuple[Tensor, Choices, Experts]:
    """Random tokens, some of them padding, and experts that each multiply by their own number."""
    generator = torch.Generator().manual_seed(share.ep_rank)
    rows = torch.rand(form.shape, generator=generator).to(device, form.dtype)
    shares, chosen = torch.rand(len(rows), routing.count, generator=generator).topk(
        routing.per_token
    )
    chosen[1::4] = -1

    def experts(x: GemmInput, choices: Choices) -> Tensor:
        assert x.plain is not None
        numbers = (choices.experts + share.own.start + 1) / routing.count
        factors = torch.where(choices.experts >= 0, numbers * choices.shares, 0.0)
        return (x.plain * factors.sum(1, keepdim=True)).to(form.dtype)

    return rows, Choices(chosen.to(device, torch.int32), shares.to(device)), experts


def _numbered_within(held: range, chosen: Tensor) -> Tensor:
    """The choices as the rank that holds these experts numbers them, and -1 for the others."""
    return torch.where((chosen >= held.start) & (chosen < held.stop), chosen - held.start, -1)


def _pack(parts: Sequence[Tensor]) -> Tensor:
    """A token's hidden state, experts and their weights, as one row of bytes."""
    return torch.cat([part.view(torch.uint8) for part in parts], dim=1)


def _run(experts: Experts, packed: Tensor, forms: Sequence[Tensor]) -> Tensor:
    """`forms` have the widths and types of the parts that were packed."""
    parts = packed.split([form.shape[1] * form.itemsize for form in forms], dim=1)
    rows, *choices = (p.contiguous().view(f.dtype) for p, f in zip(parts, forms, strict=True))
    return experts(GemmInput(rows), Choices(*choices))
