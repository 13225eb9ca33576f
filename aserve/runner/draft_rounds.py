"""The inputs of a drafter's passes, which look ahead of lengths that only the device knows.

The host lists the drafting requests once, with work lists for the furthest position that any pass
can reach. Each pass then finds its true positions on the device. A position for which the request
has no page yet is sent to the spare row, so the drafts from there on are merely wrong.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from msgspec import structs
from torch import Tensor

from aserve.core.cache_layout import CacheLayout
from aserve.core.capacity import Capacity
from aserve.core.steps import StepPlan
from aserve.kernels.batch import Batch
from aserve.kernels.drafts.reference import RoundLayout
from aserve.layers.loader import Loader
from aserve.runner.inputs import StepInputs
from aserve.runner.shapes import Shape, Shapes
from aserve.runner.staging import StagedLists
from aserve.runner.tables import Tables


class DraftRounds:
    def __init__(
        self,
        capacity: Capacity,
        layout: CacheLayout,
        tables: Tables,
        loader: Loader,
        shapes: Shapes,
        accepted: Tensor,  # by sample of the target's step
    ) -> None:
        assert capacity.drafter is not None
        self.capacity, self.tables, self._accepted = capacity, tables, accepted
        self.kernels, self._block = loader.kernels, capacity.drafter.block
        self.width = self._block or 1
        self.most_requests = capacity.verify_tokens // 2
        self._shapes, most = shapes, shapes.samples.fit(max(self.most_requests, 1))
        # Every token of a block is a decode of its own.
        room = structs.replace(capacity, rows=most * self.width, step_tokens=most * self.width)
        self.inputs = StepInputs(room, layout, tables, loader, None)
        self._staged = StagedLists([(most, 3)], accepted.device)  # as `begin_round` takes them
        self._lines: list[tuple[int, int, int]] = []
        # A mask needs the host to have seen the token before it, so drafts are sampled with none.
        self.sampling = replace(
            tables.sampling, allowed=torch.full_like(tables.sampling.allowed[:most], -1)
        )
        # A line for each draft. The sampler writes logprobs to the next line, which nobody reads.
        self.drafts = accepted.new_zeros(capacity.most_drafts + 1, _aligned(most))

    def counts(self, requests: int) -> range:
        """The numbers of drafts that a plan may ask for, in a round that is padded to this size."""
        smaller = [size for size in self._shapes.samples.sizes if size < requests]
        fewest = min(max(smaller, default=0) + 1, requests)
        return range(1, self.capacity.drafts_each(fewest) + 1)

    def write(self, plan: StepPlan, firsts: Sequence[int]) -> int:
        """Queue the copy of the drafting requests, and return their padded number."""
        reach = max(self.width, plan.proposals or 0)
        lines, furthest = [], []
        for piece, first, limit in zip(plan.sampled, firsts, plan.draft_limits, strict=True):
            if limit:
                lines.append((plan.rows[piece], limit, first))
                furthest.append(min(plan.starts[piece] + plan.counts[piece] + reach, limit) - 1)
        requests = self._shapes.samples.fit(len(lines))
        self._write(lines, furthest, requests)
        return requests

    def pad(self, requests: int) -> None:
        self._write([], [0] * requests, requests)

    def begin(self, requests: int, count: int, states: Tensor) -> "Round":
        listed, reach = self._staged.on_device[0][:requests], self._block or count
        empty, room = listed.new_empty, _aligned(requests)
        tokens = empty(reach, requests, 2)
        if self._block:  # a pass lists its tokens by request
            tokens = tokens.view(requests, reach, 2).transpose(0, 1)
        chosen = states.new_empty(requests, states.shape[1])
        layout = RoundLayout(chosen, tokens, empty(2, reach, room), empty(2, room * reach))
        self.kernels.begin_round(listed, self._accepted, self.tables.rows.lengths, states, layout)
        return Round(self, layout, count)

    def _write(self, lines: list[tuple[int, int, int]], furthest: list[int], requests: int) -> None:
        lines = lines + [(self.tables.spare_row, 0, 0)] * (requests - len(lines))
        if lines != self._lines:
            self._lines = lines
            self._staged.write([np.array(lines)])
        rows = [line[0] for line in lines[: len(furthest)] for _ in range(self.width)]
        starts = [start for start in furthest for _ in range(self.width)]
        plan = StepPlan(number=-1, rows=rows, starts=starts, counts=[1] * len(rows))
        self.inputs.write(plan, Shape(requests * self.width, "decode"))


class Round:
    """A `DraftRound`. On a GPU, all of it runs only while a graph is captured."""

    def __init__(self, rounds: DraftRounds, layout: RoundLayout, count: int) -> None:
        self._rounds, self._layout = rounds, layout
        self.count, self.states = count, layout.states
        self._shape = Shape(len(layout.states) * rounds.width, "decode")

    def batch(self, offset: int) -> Batch:
        return self._rounds.inputs.lay_out(self._shape, self._layout.tokens[offset])

    def block(self) -> Batch:
        tokens = self._layout.tokens.transpose(0, 1).flatten(0, 1)
        return self._rounds.inputs.lay_out(self._shape, tokens, self._layout.lasts)

    def sample(self, logits: Tensor, offset: int, columns: Tensor | None = None) -> Tensor:
        state = self._rounds.sampling
        if columns is not None:
            columns = _widened(columns, state.vocabulary, -1)
        else:
            logits = _widened(logits, state.vocabulary, -torch.inf)
        rows, positions = self._layout.samples[:, offset - 1, : len(logits)]
        picks = self._rounds.drafts[offset - 1 : offset + 1, : len(logits)]
        self._rounds.kernels.sample(logits, rows, positions, state, picks, columns)
        return picks[0]


def _widened(x: Tensor, width: int, value: float) -> Tensor:
    return x if x.shape[-1] >= width else F.pad(x, (0, width - x.shape[-1]), value=value)


def _aligned(count: int) -> int:
    """Triton compiles anew for an unaligned pointer or stride."""
    return -(-count // 16) * 16
