"""Runs a drafter in two graphs: one catches its cache up with the step, and one drafts."""

from functools import partial

import torch
from torch import Tensor

from aserve.core.steps import StepPlan
from aserve.models.base import Carry
from aserve.models.drafters.base import Drafter
from aserve.runner.device import download, lazy_zeros
from aserve.runner.draft_rounds import DraftRounds
from aserve.runner.graphs import Graphs
from aserve.runner.inputs import StepInputs
from aserve.runner.pending import PendingStep
from aserve.runner.shapes import Shape, Shapes

_WORTH_VERIFYING = 0.1  # the least chance, by a drafter's confidence head, that a draft is accepted


class DrafterProposer:
    def __init__(
        self,
        drafter: Drafter,
        carry: Carry,
        inputs: StepInputs,
        rounds: DraftRounds,
        shapes: Shapes,
        graphs: Graphs | None,
    ) -> None:
        self._drafter, self._carry, self._inputs = drafter, carry, inputs
        self._rounds, self._shapes, self._graphs = rounds, shapes, graphs
        hidden, width = carry["hidden"], max(drafter.state_width, 1)
        self._states = lazy_zeros(len(hidden), width, dtype=hidden.dtype, device=hidden.device)
        # Padding writes to a last line, which nobody reads.
        lines, most = shapes.most_verified + 1, rounds.capacity.most_drafts
        self._proposals = hidden.new_zeros(lines, 1 + most, dtype=torch.int32)

    def __call__(self, plan: StepPlan, shape: Shape, step: PendingStep) -> None:
        if plan.proposals is None:
            return
        if self._graphs is None:
            self._catch_up(shape)
        else:
            self._graphs.replay(("catch up", shape))
        if not plan.proposals:
            return
        requests = self._rounds.write(plan, step.firsts)
        if self._graphs is None:
            self._draft(requests, plan.proposals)
        else:
            self._graphs.replay(("draft", requests, plan.proposals))
        step.proposals = download(self._proposals)

    def run_dummy_step(self, shape: Shape) -> None:
        self._catch_up(shape)
        requests = self._shapes.samples.fit(min(shape.tokens, self._rounds.most_requests))
        for count in self._rounds.counts(requests)[-1:]:
            self._rounds.pad(requests)
            self._draft(requests, count)

    def prepare(self, shape: Shape) -> None:
        work = {("catch up", shape): partial(self._catch_up, shape)}
        counts = self._rounds.counts(shape.tokens) if shape.kind == "decode" else ()
        rounds = {("draft", shape.tokens, n): partial(self._draft, shape.tokens, n) for n in counts}
        if rounds:
            self._rounds.pad(shape.tokens)
        for key, run in (*work.items(), *rounds.items()):
            if self._graphs is None:
                run()
            else:
                self._graphs.capture(key, run)

    def _catch_up(self, shape: Shape) -> None:
        carry = {name: buffer[: shape.tokens] for name, buffer in self._carry.items()}
        states = self._drafter.catch_up(
            carry, self._inputs.batch(shape), self._inputs.next_ids(shape)
        )
        if states is not None:
            self._states[: shape.tokens] = states

    def _draft(self, requests: int, count: int) -> None:
        drafting = self._rounds.begin(requests, count, self._states)
        chances = self._drafter.draft(drafting)
        self._proposals.zero_()
        lines = torch.stack([_worth_verifying(chances, drafting.drafts), *drafting.drafts], dim=1)
        self._proposals[:, : 1 + count].index_copy_(0, drafting.lines, lines)


def _worth_verifying(chances: Tensor | None, drafts: list[Tensor]) -> Tensor:
    if chances is None:
        return torch.full_like(drafts[0], len(drafts))
    return (chances.cumprod(1) >= _WORTH_VERIFYING).sum(1, dtype=torch.int32).clamp_(min=1)
