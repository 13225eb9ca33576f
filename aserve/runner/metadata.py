"""Builders of attention metadata: each kind of cache group lists a step's work for its kernels."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from aserve.core.cache_layout import PagedSpec
from aserve.core.capacity import Capacity
from aserve.core.steps import StepPlan
from aserve.kernels.attention import work_lists
from aserve.kernels.batch import (
    ITEM_FIELDS,
    TILE_FIELDS,
    TILE_TOKENS,
    AttentionMetadata,
    LatentWork,
    Piece,
    WorkLists,
)
from aserve.kernels.hardware import multiprocessors
from aserve.runner.shapes import Shape

STRETCH = 128  # a decode's work is listed as if its context ended at a multiple of this
_PROGRAMS_PER_PROCESSOR = 3  # that the decode kernel aims for
_NOTHING = np.empty(0, np.int32)


class MetadataBuilder(Protocol):
    @property
    def shapes(self) -> Sequence[tuple[int, ...]]:
        """Of the lists that it needs on the device."""

    def list_work(self, plan: StepPlan) -> Sequence[np.ndarray]:
        """The values of those lists. It runs on the host, for every step."""

    def fill(self, metadata: AttentionMetadata, lists: list[Tensor], shape: Shape) -> None:
        """Point the kernels at the lists. On a GPU it runs only while a graph is captured."""


def metadata_builder(
    spec: PagedSpec, capacity: Capacity, device: torch.device, dtype: torch.dtype
) -> MetadataBuilder:
    if spec.kind == "vectors":
        return NoWorkLists()
    if device.type == "cpu":
        return ReferenceBuilder()
    if spec.kind == "mla":
        return LatentBuilder(capacity, device, dtype)
    return GroupedQueryBuilder(spec, capacity, device)


class GroupedQueryBuilder:
    def __init__(self, spec: PagedSpec, capacity: Capacity, device: torch.device) -> None:
        self._rows = capacity.rows
        self._kv_heads = kv_heads = spec.slot[1]
        self._window = spec.window and spec.window + STRETCH - 1  # of any token in the stretch
        self._splits = -(-multiprocessors(device) * _PROGRAMS_PER_PROCESSOR // kv_heads)
        items = capacity.rows + self._splits
        tiles = capacity.rows + capacity.step_tokens // TILE_TOKENS
        self.shapes = (3,), (items, ITEM_FIELDS), (tiles, TILE_FIELDS), (capacity.verify_tokens, 3)
        self._arrivals = torch.zeros(items * kv_heads, dtype=torch.int32, device=device)

    def list_work(self, plan: StepPlan) -> Sequence[np.ndarray]:
        pieces = plan.rows, plan.starts, plan.counts
        tiles = merges = _NOTHING
        if plan.drafts:
            items, merges = work_lists.verify_items(*pieces, self._splits, self._window)
        else:
            singles = plan.counts.count(1)  # pieces of one token come first
            rows, starts = np.array([plan.rows[:singles], plan.starts[:singles]], np.int32)
            items = work_lists.decode_items(
                rows, starts, self._splits, self._window, self._kv_heads
            )
            if singles < len(plan.counts):
                tiles = np.array(work_lists.prefill_tiles(singles, *(p[singles:] for p in pieces)))
        return np.array([len(items), len(tiles), len(merges)]), items, tiles, merges

    def fill(self, metadata: AttentionMetadata, lists: list[Tensor], shape: Shape) -> None:
        lengths, items, tiles, merges = lists
        metadata.work = WorkLists(
            lengths=lengths,
            items=items[: min(shape.tokens, self._rows) + self._splits],
            tiles=tiles if shape.kind == "prefill" else tiles[:0],
            arrivals=self._arrivals,
            merges=merges if shape.kind == "verify" else None,
        )


class LatentBuilder:
    def __init__(self, capacity: Capacity, device: torch.device, dtype: torch.dtype) -> None:
        self._splits, tokens = multiprocessors(device), capacity.step_tokens
        # Tiles of context that a step may expand: the longest request's, and two steps' worth more.
        self._room = -(-(capacity.max_model_len + 2 * tokens) // TILE_TOKENS)
        if dtype == torch.float32:  # only tensor cores read the expanded context
            self._room = 0
        items, tiles = tokens + self._splits, capacity.rows + tokens // TILE_TOKENS
        self.shapes = (4,), (items, ITEM_FIELDS), (tokens, 3), (tiles, TILE_FIELDS), (self._room, 3)

    def list_work(self, plan: StepPlan) -> Sequence[np.ndarray]:
        return work_lists.latent_work(plan.rows, plan.starts, plan.counts, self._splits, self._room)

    def fill(self, metadata: AttentionMetadata, lists: list[Tensor], shape: Shape) -> None:
        lengths, items, absorbed, tiles, contexts = lists
        if shape.kind != "prefill" or not self._room or shape.tokens < work_lists.EXPANDED_FROM:
            tiles = tiles[:0]
        items = items[: shape.tokens + self._splits]
        metadata.latent_work = LatentWork(lengths, items, absorbed, tiles, contexts)


class NoWorkLists:
    """For kernels that find their work from each token's row and position alone."""

    shapes = ()

    def list_work(self, plan: StepPlan) -> Sequence[np.ndarray]:
        return ()

    def fill(self, metadata: AttentionMetadata, lists: list[Tensor], shape: Shape) -> None:
        pass


class ReferenceBuilder:
    """For the torch kernels, which run eagerly and gather each piece's context by its slots."""

    shapes = ()

    def list_work(self, plan: StepPlan) -> Sequence[np.ndarray]:
        self._plan = plan
        return ()

    def fill(self, metadata: AttentionMetadata, lists: list[Tensor], shape: Shape) -> None:
        plan, size, positions = self._plan, metadata.page_size, metadata.positions.tolist()
        for row, count, end in zip(plan.rows, plan.counts, accumulate(plan.counts), strict=True):
            context = positions[end - 1] + 1
            pages = metadata.page_table[row, : -(-context // size)]
            slots = (pages[:, None] * size + torch.arange(size)).flatten()[:context]
            metadata.pieces.append(Piece(slice(end - count, end), slots))
