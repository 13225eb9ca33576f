"""The work lists of latent attention, in a buffer of their own that graphs can read."""

import numpy as np
import torch

from aserve.core.steps import Capacity, StepPlan
from aserve.kernels.attention.work_lists import EXPANDED_FROM, latent_work
from aserve.kernels.batch import ITEM_FIELDS, TILE_FIELDS, TILE_TOKENS, LatentWork
from aserve.kernels.hardware import multiprocessors


class LatentInputs:
    def __init__(self, capacity: Capacity, device: torch.device, dtype: torch.dtype) -> None:
        self._splits = multiprocessors(device)
        tokens = capacity.step_tokens
        tiles = capacity.rows + tokens // TILE_TOKENS
        # The longest request always fits, beside a step's worth of others.
        self._room = -(-(capacity.max_model_len + 2 * tokens) // TILE_TOKENS)
        if dtype == torch.float32:  # only tensor cores read the expanded context
            self._room = 0
        shapes = [(1, 4), (tokens + self._splits, ITEM_FIELDS), (tokens, 3)]
        shapes += [(tiles, TILE_FIELDS), (self._room, 3)]
        # Triton compiles anew for a pointer that is not aligned.
        self._starts = np.cumsum([0, *(-(-lines * fields // 4) * 4 for lines, fields in shapes)])
        self._buffer = torch.zeros(self._starts[-1], dtype=torch.int32, device=device)
        self._lists = [
            self._buffer[start : start + lines * fields].view(lines, fields)
            for start, (lines, fields) in zip(self._starts, shapes, strict=False)
        ]

    def write(self, plan: StepPlan) -> None:
        staged = torch.empty(len(self._buffer), dtype=torch.int32, pin_memory=True)
        lists = latent_work(plan.rows, plan.starts, plan.counts, self._splits, self._room)
        for start, values in zip(self._starts, lists, strict=False):
            staged.numpy()[start : start + values.size] = values.ravel()
        self._buffer.copy_(staged, non_blocking=True)

    def work(self, tokens: int, prefills: bool) -> LatentWork:
        lengths, items, absorbed, tiles, contexts = self._lists
        tiles = tiles[: None if prefills and self._room and tokens >= EXPANDED_FROM else 0]
        return LatentWork(lengths, items[: tokens + self._splits], absorbed, tiles, contexts)
