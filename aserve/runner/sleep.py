"""Give a GPU's memory back for a while: weights wait in host memory, and caches are dropped.

CUDA graphs hold addresses, and torch's allocator cannot give up memory and keep its addresses. So
the first sleep moves every large tensor to an `AddressRange`, and captures the graphs once more.
Waking then only maps those ranges and copies the weights back. A model that never sleeps pays
nothing for any of this.
"""

import ctypes
import gc
import mmap
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FunctionType, ModuleType

import torch
from torch import Tensor

from aserve.comm.expert_group import ExpertGroup
from aserve.comm.tensor_group import TensorGroup
from aserve.core.errors import StartupError
from aserve.core.host_memory import free_host_memory
from aserve.kernels.suite import Kernels
from aserve.moe.dispatch import Dispatch
from aserve.runner.address_range import AddressRange
from aserve.runner.executor import Executor

_SMALLEST = 1 << 20  # bytes; smaller tensors stay, since a range takes at least twice this
# The last four hold the workspaces of collectives, whose addresses other ranks know.
_NOT_SEARCHED = type, ModuleType, Kernels, TensorGroup, ExpertGroup, Dispatch


class CpuSleep:
    """The weights are in host memory already, so only the caches go."""

    def __init__(self, executor: Executor) -> None:
        self.asleep = False
        self._executor = executor

    def prepare(self) -> None:
        """Do what may be refused, before any rank goes to sleep."""

    def sleep(self, advance: Callable[[], None]) -> None:
        for cache in self._executor.caches:
            start = -(-cache.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
            size = max(cache.data_ptr() + cache.nbytes - start, 0) // mmap.PAGESIZE * mmap.PAGESIZE
            span = ctypes.c_void_p(start), ctypes.c_size_t(size)
            ctypes.CDLL(None).madvise(*span, mmap.MADV_DONTNEED)  # they come back as zeros
        self.asleep = True

    def wake_up(self) -> None:
        self.asleep = False

    def store(self, tensor: Tensor, values: Tensor) -> None:
        """Overwrite a weight, asleep or awake."""
        tensor.copy_(values)

    def close(self) -> None:
        pass


@dataclass(slots=True)
class _Block:
    """One storage, with every tensor that is a view of it."""

    contents: Tensor  # as bytes
    views: list[Tensor]  # until they have been moved
    saved: Tensor | None  # in host memory, unless it is a cache
    range: AddressRange | None = None

    def save(self) -> None:
        if self.saved is not None:
            self.saved.copy_(self.contents, non_blocking=True)

    def restore(self) -> None:
        if self.saved is None:  # attention multiplies unused slots by 0, so they must be finite
            self.contents.zero_()
        else:
            self.contents.copy_(self.saved, non_blocking=True)


class GpuSleep(CpuSleep):
    def __init__(self, executor: Executor, device: torch.device) -> None:
        super().__init__(executor)
        self._device = device
        self._blocks: dict[int, _Block] = {}  # by address

    def prepare(self) -> None:
        torch.cuda.synchronize()
        found: dict[int, list[Tensor]] = {}
        for tensor in _reachable_tensors(self._executor):
            if tensor.device == self._device and tensor.layout == torch.strided:
                found.setdefault(tensor.untyped_storage().data_ptr(), []).append(tensor)
        self._forget([address for address in self._blocks if address not in found])
        caches = {cache.untyped_storage().data_ptr() for cache in self._executor.caches}
        for address, views in found.items():
            storage = views[0].untyped_storage()
            if not storage.resizable() or (size := storage.nbytes()) < _SMALLEST:
                continue  # it is in a range already, is not torch's, or is small
            saved = None
            if address not in caches:
                if 2 * size > free_host_memory():  # pinned sizes are rounded up to a power of two
                    raise StartupError("The host has too little free memory for the weights.")
                saved = torch.empty(size, dtype=torch.uint8, pin_memory=views[0].is_cuda)
            self._blocks[address] = _Block(self._as_bytes(storage), views, saved)

    @torch.no_grad()
    def sleep(self, advance: Callable[[], None]) -> None:
        if self.asleep:
            return
        if moving := [block for block in self._blocks.values() if block.range is None]:
            self._move(moving)
            self._executor.prepare_shapes(lambda *_: advance())
        for block in self._blocks.values():
            block.save()
        self._unmap()
        self.asleep = True

    def wake_up(self) -> None:
        if not self.asleep:
            return
        try:
            for block in self._blocks.values():
                assert block.range is not None
                block.range.map()
                block.restore()
        except MemoryError:
            self._unmap()
            raise StartupError(
                f"Too little of the memory of {self._device} is free for the model to wake up."
            ) from None
        torch.cuda.synchronize()
        self.asleep = False

    def store(self, tensor: Tensor, values: Tensor) -> None:
        if self.asleep and (block := self._blocks.get(tensor.untyped_storage().data_ptr())):
            assert block.saved is not None
            place = tensor.shape, tensor.stride(), tensor.storage_offset()
            tensor = block.saved.view(tensor.dtype).as_strided(*place)
        tensor.copy_(values)

    def close(self) -> None:
        if self._blocks:
            torch.cuda.synchronize()
            self._forget([*self._blocks])
            torch._C._host_emptyCache()

    def _move(self, blocks: list[_Block]) -> None:
        """By way of the host, since the GPU has no room for a second copy."""
        for block in blocks:
            block.save()
        torch.cuda.synchronize()
        if self._executor.graphs is not None:
            self._executor.graphs.clear()
        for block in blocks:
            old = block.contents.untyped_storage()
            block.range = AddressRange(old.nbytes(), self._device)
            new = block.range.storage()
            for view in block.views:
                view.set_(new, view.storage_offset(), view.shape, view.stride())
            block.contents, block.views = self._as_bytes(new), []
            old.resize_(0)  # a view still refers to the tensor that it was made from
        self._blocks = {block.contents.data_ptr(): block for block in self._blocks.values()}
        gc.collect()
        torch.cuda.empty_cache()
        for block in blocks:
            assert block.range is not None
            block.range.map()
            block.restore()
        torch.cuda.synchronize()

    def _unmap(self) -> None:
        torch.cuda.synchronize()
        for block in self._blocks.values():
            assert block.range is not None
            block.range.unmap()
        torch.cuda.empty_cache()

    def _forget(self, addresses: list[int]) -> None:
        for block in map(self._blocks.pop, addresses):
            if block.range is not None:
                block.range.close()

    def _as_bytes(self, storage: torch.UntypedStorage) -> Tensor:
        return torch.empty(0, dtype=torch.uint8, device=self._device).set_(storage)


def _reachable_tensors(root: object) -> Iterator[Tensor]:
    stack, seen = [root], {id(root)}
    while stack:
        if isinstance(each := stack.pop(), Tensor):
            yield each
        elif not isinstance(each, _NOT_SEARCHED):
            # A function's globals would lead everywhere.
            holder = each.__closure__ if isinstance(each, FunctionType) else each
            for child in gc.get_referents(holder):
                if id(child) not in seen:
                    seen.add(id(child))
                    stack.append(child)
