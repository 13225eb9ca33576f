"""Runs a drafter in two graphs: one catches its cache up with the step, and one drafts."""

from functools import partial

from torch import Tensor

from aserve.core.steps import StepPlan
from aserve.models.base import Carry
from aserve.models.drafters.base import Drafter
from aserve.runner.device import download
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
        sampled: Tensor,  # the tail's tokens
        rounds: DraftRounds,
        shapes: Shapes,
        graphs: Graphs | None,
        *,
        relayed: bool,  # whether other stages need the drafts, which then go to the host
    ) -> None:
        self._drafter, self._carry, self._inputs = drafter, carry, inputs
        self._rounds, self._shapes, self._graphs = rounds, shapes, graphs
        # By sample. A step with more samples than this is too crowded for drafts.
        self._states = carry["hidden"].new_zeros(shapes.most_verified, max(drafter.state_width, 1))
        self._sampled = sampled
        self._proposals = rounds.drafts.new_zeros(rounds.drafts.shape[::-1]) if relayed else None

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
        if self._proposals is not None:
            drafting = (piece for piece, limit in enumerate(plan.draft_limits) if limit)
            step.proposals = download(self._proposals)
            step.proposed = {piece: line for line, piece in enumerate(drafting)}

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
        batch = self._inputs.batch(shape)
        if shape.kind == "verify":  # a sample follows every token
            next_ids = self._sampled[: shape.tokens]
        else:
            next_ids = self._inputs.next_ids(shape)
            batch.needed = self._inputs.samples(min(shape.tokens, len(self._states))).tokens
        if (states := self._drafter.catch_up(carry, batch, next_ids)) is not None:
            self._states[: len(states)] = states

    def _draft(self, requests: int, count: int) -> None:
        chances = self._drafter.draft(self._rounds.begin(requests, count, self._states))
        if self._proposals is not None:
            lines = self._proposals[:requests]
            lines[:, 1 : 1 + count] = self._rounds.drafts[:count, :requests].T
            if chances is None:
                lines[:, 0].fill_(count)
            else:
                lines[:, 0] = (chances.cumprod(1) >= _WORTH_VERIFYING).sum(1).clamp_(min=1)
