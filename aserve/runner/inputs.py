"""A step's layout, in one buffer whose address never changes, so that graphs can read it."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from aserve.core.steps import Capacity, StepPlan
from aserve.kernels.attention.work_lists import decode_items, prefill_tiles
from aserve.kernels.batch import ITEM_FIELDS, TILE_FIELDS, TILE_TOKENS, Batch, Piece, WorkLists
from aserve.kernels.hardware import multiprocessors
from aserve.runner.latent_inputs import LatentInputs
from aserve.runner.tables import Tables

_PROGRAMS_PER_PROCESSOR = 3  # that the decode kernel aims for


class Shape(NamedTuple):
    """All that a body graph depends on."""

    tokens: int  # with padding
    prefills: bool


def count_decodes(plan: StepPlan) -> int:
    if plan.counts[-1] == 1 and max(plan.counts) == 1:
        return len(plan.counts)
    return next(index for index, count in enumerate(plan.counts) if count > 1)


class StepInputs:
    def __init__(
        self,
        capacity: Capacity,
        tables: Tables,
        kv_heads: int,
        device: torch.device,
        *,
        latent: torch.dtype | None,
    ) -> None:
        self._capacity = capacity
        self._tables = tables
        self._on_gpu = device.type == "cuda"
        self._latent = LatentInputs(capacity, device, latent) if latent and self._on_gpu else None
        self._splits = 0
        if self._on_gpu:
            processors = multiprocessors(device)
            self._splits = -(-processors * _PROGRAMS_PER_PROCESSOR // kv_heads)
        tokens, rows = capacity.step_tokens, capacity.rows
        sizes = {
            "lengths": 2,
            "sampled": 3 * rows,  # the token's index in the step, its row, the position to fill
            "items": (rows + self._splits) * ITEM_FIELDS,
            "tiles": (rows + tokens // TILE_TOKENS) * TILE_FIELDS,
            "rows": tokens,
            "positions": tokens,
        }
        self._spans, end = {}, 0
        for name, size in sizes.items():
            self._spans[name] = slice(end, end + size)
            end += -(-size // 4) * 4  # Triton compiles anew for a pointer that is not aligned
        self._buffer = torch.zeros(end, dtype=torch.int32, device=device)
        self._arrivals = self._buffer.new_zeros((rows + self._splits) * kv_heads)
        self._pieces: list[Piece] = []

    def write(self, plan: StepPlan, tokens: int) -> None:
        """Lay out the plan, padded to this many tokens."""
        staged = torch.empty(len(self._buffer), dtype=torch.int32, pin_memory=self._on_gpu)
        data = staged.numpy()
        field = {name: data[span] for name, span in self._spans.items()}
        rows, starts, counts = np.array([plan.rows, plan.starts, plan.counts], np.int32)
        ends = counts.cumsum()
        real, spare = ends[-1], self._tables.spare_row
        field["rows"][:real] = rows.repeat(counts)
        field["rows"][real:tokens] = spare
        field["positions"][:real] = (starts + counts - ends).repeat(counts) + np.arange(real)
        field["positions"][real:tokens] = 0
        chosen = np.array(plan.sampled, np.intp)
        sampled = field["sampled"].reshape(3, -1)
        sampled[:, : len(chosen)] = ends[chosen] - 1, rows[chosen], (starts + counts)[chosen]
        sampled[:, len(chosen) :] = [[0], [spare], [0]]
        if self._latent is not None:
            self._latent.write(plan)
        elif self._on_gpu:
            n = count_decodes(plan)
            items = decode_items(rows[:n], starts[:n], self._splits)
            tiles = prefill_tiles(n, plan.rows[n:], plan.starts[n:], plan.counts[n:])
            field["lengths"][:] = len(items), len(tiles)
            field["items"][: items.size] = items.ravel()
            field["tiles"][: len(tiles) * TILE_FIELDS] = np.ravel(tiles)
        else:
            self._pieces = list(map(self._piece, plan.rows, plan.starts, plan.counts, ends))
        used = self._spans["positions"].start + tokens
        self._buffer[:used].copy_(staged[:used], non_blocking=True)

    def batch(self, shape: Shape) -> Batch:
        rows = self._field("rows")[: shape.tokens]
        positions = self._field("positions")[: shape.tokens]
        size, pages = self._capacity.page_size, self._tables.pages
        slots = pages[rows, positions // size] * size + positions % size
        if not self._on_gpu:
            return Batch(rows, positions, slots, pages, size, self._pieces)
        if self._latent is not None:
            return Batch(rows, positions, slots, pages, size, latent_work=self._latent.work(*shape))
        items = min(shape.tokens, self._capacity.rows) + self._splits
        work = WorkLists(
            lengths=self._field("lengths"),
            items=self._field("items").view(-1, ITEM_FIELDS)[:items],
            tiles=self._field("tiles")[: None if shape.prefills else 0],
            arrivals=self._arrivals,
        )
        return Batch(rows, positions, slots, pages, size, work=work)

    def sampled(self, count: int) -> tuple[Tensor, ...]:
        return self._field("sampled").view(3, -1)[:, :count].unbind()

    def _field(self, name: str) -> Tensor:
        return self._buffer[self._spans[name]]

    def _piece(self, row: int, start: int, count: int, end: int) -> Piece:
        size = self._capacity.page_size
        pages = self._tables.pages[row, : -(-(start + count) // size)]
        slots = (pages[:, None] * size + torch.arange(size)).flatten()[: start + count]
        return Piece(slice(int(end) - count, int(end)), slots)
