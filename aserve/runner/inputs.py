"""A step's inputs: the host lists its tokens by row and offset, and the device looks them up."""

from itertools import islice

import numpy as np
from msgspec import structs
from torch import Tensor

from aserve.core.cache_layout import CacheLayout
from aserve.core.capacity import Capacity
from aserve.core.steps import StepPlan
from aserve.kernels.batch import AttentionMetadata, Batch
from aserve.kernels.drafts.reference import Samples
from aserve.kernels.step_layout.reference import StepLayout
from aserve.layers.loader import Loader
from aserve.runner.metadata import STRETCH, metadata_builder
from aserve.runner.shapes import Shape
from aserve.runner.staging import StagedLists
from aserve.runner.states import RecurrentStates
from aserve.runner.tables import Tables


class StepInputs:
    def __init__(
        self,
        capacity: Capacity,
        cache_layout: CacheLayout,
        tables: Tables,
        loader: Loader,
        states: RecurrentStates | None,
    ) -> None:
        device, dtype = loader.checkpoint.device, loader.checkpoint.dtype
        self._tables, self._states = tables, states
        self._lay_out_step = loader.kernels.lay_out_step
        self._groups = cache_layout.groups
        # Groups with equal specs differ only in their page tables, so they share work lists.
        self._builders = {
            spec: metadata_builder(spec, capacity, device, dtype) for spec in self._groups
        }
        tokens, samples = capacity.step_tokens, min(capacity.rows, capacity.step_tokens)
        work = [shape for builder in self._builders.values() for shape in builder.shapes]
        state_work = states.shapes if states else ()
        self._staged = StagedLists([*work, *state_work, (4, samples), (tokens, 2)], device)
        lists = iter(self._staged.on_device)
        self._work = {spec: [*islice(lists, len(b.shapes))] for spec, b in self._builders.items()}
        *self._state_work, self._samples, self._tokens = lists
        # A sample is (token's index in the step, drafts, row, offset), as `Samples` describes.
        self._padding = np.tile(np.array([[0], [-1], [tables.spare_row], [0]], np.int32), samples)
        zeros = self._tokens.new_zeros
        slots = zeros(len(self._groups), -(-tokens // 16) * 16)  # each group's is aligned
        self._layout = StepLayout(zeros(tokens), zeros(tokens), slots, zeros(samples))
        self._written: object = None  # all that the lists on the device depend on

    @property
    def ids(self) -> Tensor:
        return self._layout.ids

    def write(self, plan: StepPlan, shape: Shape) -> None:
        """Queue the copy of the plan's pieces, padded to the shape, unless they are there already.

        Decodes need only an upper bound of their positions. With that rounded up, the same requests
        have the same lists for many steps in a row.
        """
        if shape.kind == "prefill":
            self._written = None
            return self._write(plan, shape)
        pieces = zip(plan.starts, plan.counts, strict=True)
        starts = [start + -(start + count) % STRETCH for start, count in pieces]
        wanted = shape, plan.rows, starts, plan.counts, plan.sampled
        if wanted != self._written:
            self._written = wanted
            self._write(structs.replace(plan, starts=starts), shape)

    def _write(self, plan: StepPlan, shape: Shape) -> None:
        rows, counts = np.array([plan.rows, plan.counts], np.int32)
        ends = counts.cumsum()
        real = ends[-1]
        tokens = np.zeros((shape.tokens, 2), np.int32)
        tokens[:real, 0], tokens[real:, 0] = rows.repeat(counts), self._tables.spare_row
        if real > len(rows):
            tokens[:real, 1] = np.arange(real) - (ends - counts).repeat(counts)
        samples = self._padding.copy()
        if plan.drafts:  # a sample follows every token
            followed = np.arange(real)
            samples[1, ends - counts] = counts - 1
        else:
            followed = ends[plan.sampled] - 1
            samples[1, : len(followed)] = 0
        samples[0, : len(followed)] = followed
        samples[2:, : len(followed)] = (tokens[followed] + (0, 1)).T
        work = [each for builder in self._builders.values() for each in builder.list_work(plan)]
        state_work = self._states.list_work(plan) if self._states else ()
        self._staged.write([*work, *state_work, samples, tokens])

    def lay_out(
        self, shape: Shape, tokens: Tensor | None = None, seen: Tensor | None = None
    ) -> Batch:
        """Look up the tokens' ids, positions and slots. This is the start of a forward's graph.

        `tokens` replaces the (row, offset) pairs that the host wrote. `seen` holds a row and a
        position for each token, up to which it attends if that is not its own position.
        """
        tokens, tables = (
            self._tokens[: shape.tokens] if tokens is None else tokens,
            self._tables.rows,
        )
        self._lay_out_step(tokens, self._samples[2:], tables, self._layout)
        batch = self.batch(shape, tokens, seen)
        if self._tables.images is not None:
            batch.overlay = self._tables.images.overlay(shape)
        if self._states is not None:
            positions = self._layout.positions[: shape.tokens]
            batch.state = self._states.advance(self._state_work, tokens, positions, tables, shape)
        return batch

    def batch(
        self, shape: Shape, tokens: Tensor | None = None, seen: Tensor | None = None
    ) -> Batch:
        """The step as it was last laid out, for the attention layers."""
        layout, tables, count = self._layout, self._tables.rows, shape.tokens
        positions, groups = layout.positions[:count], []
        rows = (self._tokens if tokens is None else tokens)[:count, 0]
        rows, last = (rows, positions) if seen is None else seen[:, :count]
        for index, spec in enumerate(self._groups):
            metadata = AttentionMetadata(
                positions=last,
                rotary_positions=positions,  # for text alone, the two are the same
                slots=layout.slots[index, :count],
                page_table=tables.pages[:, index],
                page_size=tables.page_size,
                rows=rows,
            )
            self._builders[spec].fill(metadata, self._work[spec], shape)
            groups.append(metadata)
        batch = Batch(groups, layout.ids[:count])
        if self._tables.images is not None:
            self._tables.images.annotate(batch, shape, rows)
        return batch

    def look_up_ids(self, count: int) -> Tensor:
        """The first of the step's `ids`, without waiting for its forward pass to lay them out."""
        (rows, offsets), tables = self._tokens[:count].T, self._tables.rows
        return tables.tokens[rows, tables.lengths[rows] + offsets]

    def next_ids(self, shape: Shape) -> Tensor:
        """The token after each of the step's, once the tail has sampled."""
        rows, positions = self._tokens[: shape.tokens, 0], self._layout.positions[: shape.tokens]
        return self._tables.rows.tokens[rows, positions + 1]

    def samples(self, count: int) -> Samples:
        tokens, drafts, rows, _ = self._samples[:, :count]
        return Samples(tokens, rows, self._layout.sample_positions[:count], drafts)
