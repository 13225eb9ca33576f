"""Lists of integers that the host writes for every step, at addresses that CUDA graphs can keep."""

import math
from collections.abc import Sequence

import numpy as np
import torch


class StagedLists:
    """They share one buffer, so that a step costs one copy. It ends with the last list's values."""

    def __init__(self, shapes: Sequence[tuple[int, ...]], device: torch.device) -> None:
        self._starts, end = [], 0
        for shape in shapes:
            self._starts.append(end)
            end += -(-math.prod(shape) // 4) * 4  # Triton compiles anew for an unaligned pointer
        self._buffer = torch.zeros(end, dtype=torch.int32, device=device)
        self.on_device = [
            self._buffer[start : start + math.prod(shape)].view(shape)
            for start, shape in zip(self._starts, shapes, strict=True)
        ]

    def write(self, lists: Sequence[np.ndarray]) -> None:
        """Each array fills the start of its list, and leaves the rest of that list undefined."""
        used = self._starts[-1] + lists[-1].size
        staged = torch.empty(used, dtype=torch.int32, pin_memory=self._buffer.is_cuda)
        numbers = staged.numpy()
        for start, values in zip(self._starts, lists, strict=True):
            numbers[start : start + values.size] = values.ravel()
        self._buffer[:used].copy_(staged, non_blocking=True)
