"""A checkpoint whose largest tensors arrive while the rank measures its memory and captures graphs.

Neither needs the weights' values, only their addresses. A tensor holds zeros until it is filled.
"""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from aserve.layers.module import Weight
from aserve.layers.parallel_checkpoint import ParallelCheckpoint, read_file

_THREADS = 8
_CHUNK = 32 << 20  # bytes. Each thread pins this many, and takes the GIL a few times for each


class ReadAheadCheckpoint(ParallelCheckpoint):
    """Call `finish` before the first step whose results matter, and `abandon` in any case."""

    _ahead = False

    def read_ahead(self, *weights: Weight) -> Tensor:
        self._ahead = True
        try:
            return self.read(*weights)
        finally:
            self._ahead = False

    def finish(self, on_chunk: Callable[[int, int], None]) -> None:
        """`on_chunk` hears how many are done, of how many, while some have yet to be read."""
        for done, chunk in enumerate(self._chunks, 1):
            late = not chunk.done()
            chunk.result()
            if late:
                on_chunk(done, len(self._chunks))
        self.abandon()

    def abandon(self) -> None:
        self._readers.shutdown(cancel_futures=True)
        self._chunks.clear()

    def _copy_bytes(self, path: Path, start: int, dtype: torch.dtype, target: Tensor) -> None:
        if not self._ahead or dtype != target.dtype:
            return super()._copy_bytes(path, start, dtype, target)
        target.zero_()  # what the memory held before may not be finite
        self._stream.wait_stream(self._module.current_stream())
        for part in target.view(-1).split(_CHUNK // dtype.itemsize):
            self._chunks.append(self._readers.submit(self._fill, path, start, part))
            start += part.nbytes

    def _fill(self, path: Path, start: int, part: Tensor) -> None:
        staged = torch.empty(len(part), dtype=part.dtype, pin_memory=part.is_cuda)
        read_file(path, start, staged)
        with self._module.stream(self._stream):
            part.copy_(staged)

    @cached_property
    def _module(self) -> Any:
        return torch.get_device_module(self.device)

    @cached_property
    def _stream(self) -> Any:
        return self._module.Stream()

    @cached_property
    def _chunks(self) -> list[Future[None]]:
        return []

    @cached_property
    def _readers(self) -> ThreadPoolExecutor:
        # A new thread's device is the first, on which it would make a CUDA context.
        use_device = self._module.set_device
        return ThreadPoolExecutor(_THREADS, "aserve-read-ahead", use_device, (self.device,))
