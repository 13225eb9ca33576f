"""A checkpoint that several threads read, through pinned memory: for a GPU, and for an update.

Copying from a mapped file is bound by one thread's page faults.
"""

import json
from collections.abc import Container
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from pathlib import Path

import torch
from torch import Tensor

from aserve.layers.checkpoint import Checkpoint

_THREADS = 8
_SLICE = 1 << 20  # the fewest bytes that are worth a thread
_STAGED = 64 << 20  # bytes for one copy to the device, which overlaps reading the next


class ParallelCheckpoint(Checkpoint):
    unread: Container[str] = ()  # these tensors are checked as usual, and then come out as zeros

    def _move(self, name: str, stored: Tensor, source: Tensor, target: Tensor) -> None:
        if name in self.unread:
            target.zero_()
        elif source.nbytes < _SLICE or not (source.is_contiguous() and target.is_contiguous()):
            target.copy_(source)
        else:
            name = self._stored_names[name]
            start = self._offset(name) + source.data_ptr() - stored.data_ptr()
            self._copy_bytes(self._files[name], start, source.dtype, target)

    def _copy_bytes(self, path: Path, start: int, dtype: torch.dtype, target: Tensor) -> None:
        for part in target.view(-1).split(_STAGED // dtype.itemsize):
            staged = torch.empty(len(part), dtype=dtype, pin_memory=part.is_cuda)
            size = max(-(-staged.nbytes // _THREADS), _SLICE)
            starts = range(start, start + staged.nbytes, size)
            slices = staged.view(torch.uint8).split(size)
            [*self._threads.map(partial(read_file, path), starts, slices)]
            part.copy_(staged, non_blocking=True)
            start += staged.nbytes

    @cached_property
    def _threads(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(_THREADS, "aserve-read")  # they end when it is collected

    @cached_property
    def _offsets(self) -> dict[Path, dict[str, int]]:
        return {}

    def _offset(self, name: str) -> int:
        """Of a tensor in its file. safetensors has already checked the header."""
        if (path := self._files[name]) not in self._offsets:
            with path.open("rb") as file:
                length = int.from_bytes(file.read(8), "little")
                header = json.loads(file.read(length))
            header.pop("__metadata__", None)
            self._offsets[path] = {n: 8 + length + e["data_offsets"][0] for n, e in header.items()}
        return self._offsets[path][name]


def read_file(path: Path, start: int, target: Tensor) -> None:
    """Fill a tensor in host memory with a file's bytes."""
    with path.open("rb") as file:
        file.seek(start)
        if file.readinto(target.view(torch.uint8).numpy().data) != target.nbytes:
            raise OSError(f"{path} was cut short while it was being read.")
