"""A checkpoint that several threads read, through pinned memory: for a GPU, and for an update.

Copying from a mapped file is bound by one thread's page faults.
"""

import json
import os
from collections.abc import Container
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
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
            with self._files[name].open("rb", buffering=0) as file:
                for part in target.view(-1).split(_STAGED // source.itemsize):
                    staged = torch.empty(len(part), dtype=source.dtype, pin_memory=part.is_cuda)
                    self._read_into(staged, file.fileno(), start)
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

    def _read_into(self, staged: Tensor, file: int, start: int) -> None:
        data = staged.view(torch.uint8).numpy().data
        size = max(-(-len(data) // _THREADS), _SLICE)

        def read(at: int) -> int:
            return os.preadv(file, [data[at : at + size]], start + at)

        if sum(self._threads.map(read, range(0, len(data), size))) != len(data):
            raise OSError("A file of the checkpoint was cut short while it was being read.")
