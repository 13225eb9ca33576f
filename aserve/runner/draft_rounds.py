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
        self.capacity, self.tables, self.accepted = capacity, tables, accepted
        self.sample, self.width = loader.kernels.sample, capacity.drafter.block or 1
        self.most_requests = capacity.verify_tokens // 2
        self._shapes, most = shapes, shapes.samples.fit(max(self.most_requests, 1))
        # Every token of a block is a decode of its own.
        room = structs.replace(capacity, rows=most * self.width, step_tokens=most * self.width)
        self.inputs = StepInputs(room, layout, tables, loader, None)
        # By request: its row, its limit, its piece's first sample, and that sample's token.
        self._staged = StagedLists([(most, 5)], accepted.device)
        self._padding = tables.spare_row, 0, 0, 0, shapes.most_verified

    def counts(self, requests: int) -> range:
        """The numbers of drafts that a plan may ask for, in a round that is padded to this size."""
        smaller = [size for size in self._shapes.samples.sizes if size < requests]
        fewest = min(max(smaller, default=0) + 1, requests)
        return range(1, self.capacity.drafts_each(fewest) + 1)

    def write(self, plan: StepPlan, firsts: Sequence[int]) -> int:
        """Queue the copy of the drafting requests, and return their padded number."""
        ends, reach = np.cumsum(plan.counts), max(self.width, plan.proposals or 0)
        lines, furthest = [], []
        for piece, first, limit in zip(plan.sampled, firsts, plan.draft_limits, strict=True):
            if limit:
                token = first if plan.drafts else ends[piece] - 1
                lines.append((plan.rows[piece], limit, first, token, first))
                furthest.append(min(plan.starts[piece] + plan.counts[piece] + reach, limit) - 1)
        requests = self._shapes.samples.fit(len(lines))
        self._write([*lines, *[self._padding] * (requests - len(lines))], furthest)
        return requests

    def pad(self, requests: int) -> None:
        self._write([self._padding] * requests, [0] * requests)

    def begin(self, requests: int, count: int, states: Tensor) -> "Round":
        return Round(self, self._staged.on_device[0][:requests], count, states)

    def _write(self, lines: Sequence[Sequence[int]], furthest: list[int]) -> None:
        self._staged.write([np.array(lines)])
        rows = [line[0] for line in lines[: len(furthest)] for _ in range(self.width)]
        starts = [start for start in furthest for _ in range(self.width)]
        plan = StepPlan(number=-1, rows=rows, starts=starts, counts=[1] * len(rows))
        self.inputs.write(plan, Shape(len(lines) * self.width, "decode"))


class Round:
    """A `DraftRound`. On a GPU, all of it runs only while a graph is captured."""

    def __init__(self, rounds: DraftRounds, requests: Tensor, count: int, states: Tensor) -> None:
        self._rounds, self.count, self.drafts = rounds, count, list[Tensor]()
        rows, limits, samples, tokens, lines = requests.unbind(1)
        self.lines = lines.long()
        self.states = states[tokens + rounds.accepted[samples] * (limits > 0)]
        lengths, spare = rounds.tables.rows.lengths[rows], rounds.tables.spare_row
        reach = max(count + 1, rounds.width)
        offsets = torch.arange(reach, dtype=rows.dtype, device=rows.device)[:, None]
        fits = lengths + offsets < limits
        # [offsets, requests, (row, offset)], as a step lists its tokens.
        own = torch.where(fits, rows, spare)
        self._tokens = torch.stack([own, offsets * fits], dim=2)
        # [(rows, positions), offsets, requests]. Triton compiles anew for an unaligned pointer.
        sampled = torch.stack([own, (lengths + offsets) * fits])
        self._sampled = F.pad(sampled, (0, -len(rows) % 4))[..., : len(rows)]
        self._shape = Shape(len(rows) * rounds.width, "decode")

    def batch(self, offset: int) -> Batch:
        return self._rounds.inputs.lay_out(self._shape, self._tokens[offset])

    def block(self) -> Batch:
        inputs, width = self._rounds.inputs, self._rounds.width
        tokens = self._tokens[:width].transpose(0, 1)
        own = inputs.lay_out(self._shape, tokens.flatten(0, 1).contiguous())
        ids, positions = own.ids.clone(), own.groups[0].rotary_positions.clone()
        slots = [group.slots.clone() for group in own.groups]
        # Each token attends as the block's last one does, but keeps its own slot and rotation.
        last = torch.stack([tokens[:, 0, 0], tokens[..., 1].amax(1)], dim=1)
        seen = inputs.lay_out(self._shape, last.repeat_interleave(width, dim=0))
        groups = [
            replace(group, slots=own_slots, rotary_positions=positions)
            for group, own_slots in zip(seen.groups, slots, strict=True)
        ]
        return Batch(groups, ids)

    def sample(self, logits: Tensor, offset: int) -> Tensor:
        state = self._rounds.tables.sampling
        if (missing := state.vocabulary - logits.shape[1]) > 0:
            logits = F.pad(logits, (0, missing), value=-torch.inf)
        picks = self._sampled.new_empty(2, len(logits))
        rows, positions = self._sampled[:, offset]
        self._rounds.sample(logits, rows, positions, state, picks)
        self.drafts.append(picks[0])
        return picks[0]
