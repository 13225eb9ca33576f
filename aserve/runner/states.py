"""The recurrent layers' caches on one rank, and the metadata that their kernels get each step."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from aserve.core.cache_layout import StateSpec
from aserve.core.capacity import Capacity
from aserve.core.steps import StepPlan
from aserve.kernels.batch import CHUNK_TOKENS, StateCache, StateMetadata
from aserve.kernels.step_layout.reference import RowTables
from aserve.layers.recurrent import RecurrentMixer
from aserve.runner.device import lazy_zeros, upload
from aserve.runner.shapes import Shape


def state_bytes(mixers: list[RecurrentMixer], rollback: int, dtype: torch.dtype) -> int:
    """Of one request. A snapshot takes no more."""
    shapes = [_slot_shapes(mixer.state_spec, rollback) for mixer in mixers]
    narrow = sum(math.prod(shape) for _, *rings in shapes for shape in rings)
    return 4 * sum(math.prod(state) for state, *_ in shapes) + narrow * dtype.itemsize


class RecurrentStates:
    def __init__(
        self,
        mixers: list[RecurrentMixer],
        capacity: Capacity,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        rows, self._spare_row = capacity.rows + 1, capacity.rows
        self._most_pieces = min(capacity.rows, capacity.step_tokens)
        chunks = capacity.step_tokens // CHUNK_TOKENS + 2 * self._most_pieces
        self.shapes = (3,), (self._most_pieces, 4), (chunks, 2)  # of the lists on the device
        self._absorbed = torch.zeros(rows, dtype=torch.int32, device=device)

        def allocate(slots: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
            # With no pages, this is the trial that measures working memory: one slot serves all.
            held = slots if capacity.pages else 1
            zeros = lazy_zeros(len(mixers), held, *shape, dtype=dtype, device=device)
            return zeros.expand(-1, slots, *shape)

        state, inputs, *drafts = _slot_shapes(mixers[0].state_spec, capacity.rollback)
        slots = rows + (capacity.snapshots or 0)
        self._states = allocate(slots, state, torch.float32)
        self._inputs = allocate(slots, inputs, dtype)
        drafted = allocate(rows, drafts[0], dtype) if drafts else None
        self.caches = [each for each in (self._states, self._inputs, drafted) if each is not None]
        for layer, mixer in enumerate(mixers):
            own = None if drafted is None else drafted[layer]
            mixer.attach(StateCache(self._states[layer], self._inputs[layer], own))

    def restore(self, restores: list[tuple[int, int, int]]) -> None:
        """Start admitted requests from their snapshots. At position 0 the kernels read no state."""
        rows, _, lengths = upload(np.array(restores), self._absorbed.device).T
        self._absorbed.index_copy_(0, rows, lengths.int())
        for row, slot, _ in restores:
            for tensor in (self._states, self._inputs) if slot else ():
                tensor[:, row] = tensor[:, slot]

    def list_work(self, plan: StepPlan) -> Sequence[np.ndarray]:
        counts = np.array(plan.counts)
        decodes, firsts = (
            len(counts) if plan.drafts else plan.counts.count(1),
            counts.cumsum() - counts,
        )
        pieces = np.tile([0, self._spare_row, 0, 0], (self._most_pieces, 1))
        pieces[: len(counts)] = np.column_stack([firsts, plan.rows, counts, counts])
        pieces[:decodes, 3] = 1
        chunks = []
        for piece in range(decodes, len(counts)):
            start, end = plan.starts[piece], plan.starts[piece] + plan.counts[piece]
            for aligned in range(start - start % CHUNK_TOKENS, end, CHUNK_TOKENS):
                begin, stop = max(aligned, start), min(aligned + CHUNK_TOKENS, end)
                chunks.append((firsts[piece] + begin - start, stop - begin))
        return np.array([decodes, len(counts), len(chunks)]), pieces, np.array(chunks)

    def advance(
        self,
        lists: list[Tensor],
        tokens: Tensor,
        positions: Tensor,
        tables: RowTables,
        shape: Shape,
    ) -> StateMetadata:
        """Note on the device how far each state gets in this step. It runs in the step's graph."""
        counts, pieces, chunks = lists
        pieces = pieces[: shape.tokens]
        firsts, rows, _, absorbs = pieces.unbind(1)
        absorbed = self._absorbed[rows]
        self._absorbed[rows] = positions[firsts] + absorbs
        chunks = chunks if shape.kind == "prefill" else chunks[:0]
        snapshots = tables.pages[:, -1]
        return StateMetadata(
            tokens, positions, counts, pieces, absorbed, chunks, snapshots, tables.page_size
        )


def _slot_shapes(spec: StateSpec, rollback: int) -> list[tuple[int, ...]]:
    """As in a `StateCache`. A ring holds one step's accepted drafts beside the next step's."""
    ring = spec.taps + 2 * rollback
    drafts = [(ring, spec.channels + spec.gates)] if rollback else []
    return [spec.state, (ring, spec.channels), *drafts]
