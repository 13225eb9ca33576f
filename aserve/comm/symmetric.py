"""Memory that every rank of a group can address. It lies outside torch's caching allocator."""

import os
import socket
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from aserve.comm.collective_check import CollectiveCheck
from aserve.comm.nvlink import all_on_nvlink

BROKEN = "peer memory does not work"  # begins the obstacle that is a fault of the machine
_MOST_RANKS = 8
_NO_MULTICAST = "TORCH_SYMM_MEM_DISABLE_MULTICAST"
# torch names a rendezvous's keys by how many the process has had before, in any group. So ranks
# whose counts differ wait for each other until their store times out.
_rendezvous_counts: Counter[bool] = Counter()  # by whether it was for multicast, which takes more


@dataclass(slots=True)
class SymmetricBuffer:
    views: list[Tensor]  # of each rank's part
    own: Tensor
    multicast: bool


class SymmetricMemory:
    """Owns an engine's buffers. Allocating is collective, so it comes before any capture."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self._group = group
        self._device = device
        self._held: list[tuple[SymmetricBuffer, Any]] = []
        self._proven = False

    def obstacle(self, check: CollectiveCheck, *, nvlink: bool = False) -> str | None:
        """Why these ranks cannot map each other's memory, if so. All get the same answer.

        With `nvlink`, more than two GPUs that share PCIe are an obstacle too.
        """
        if self._device.type != "cuda":
            return "the ranks run on the CPU"
        if self._group.size() > _MOST_RANKS:
            return f"there are more than {_MOST_RANKS} ranks in a stage"
        if len({*check.exchange(socket.gethostname(), "naming its host").values()}) > 1:
            return "a stage's ranks are on several hosts"
        disabled = os.environ.get("NCCL_P2P_DISABLE", "") not in ("", "0")
        if _first(check, "NCCL_P2P_DISABLE is set" * disabled, "reading its environment"):
            return "NCCL_P2P_DISABLE is set"
        count, own = torch.cuda.device_count(), self._device.index
        uuids = [str(torch.cuda.get_device_properties(index).uuid) for index in range(count)]
        reachable = {
            uuid
            for index, uuid in enumerate(uuids)
            if index == own or torch.cuda.can_device_access_peer(own, index)
        }
        used = check.exchange(uuids[own], "naming its GPU")
        verdicts = check.exchange(str(reachable >= {*used.values()}), "checking peer access")
        if blind := [str(rank) for rank, verdict in verdicts.items() if verdict != "True"]:
            return f"the GPU of rank {', '.join(blind)} has no peer access to the others"
        if nvlink and len(gpus := sorted({*used.values()})) > 2:
            slow = "" if all_on_nvlink(gpus) else "no NVLink was found between all the GPUs"
            if obstacle := _first(check, slow, "checking NVLink"):
                return obstacle
        counts = str([_rendezvous_counts[multicast] for multicast in (False, True)])
        if len({*check.exchange(counts, "counting its buffers").values()}) > 1:
            return "the pool's ranks have mapped peer memory before, in different groups"
        return None if self._proven else self._try_a_sum(check)

    def allocate(
        self, shape: tuple[int, ...], dtype: torch.dtype, *, multicast: bool = False
    ) -> SymmetricBuffer:
        from torch._C._distributed_c10d import _SymmetricMemory
        from torch.distributed._symmetric_memory import rendezvous

        # The public `empty` draws on a pool that outlives the group and keeps its memory.
        strides = torch.empty(shape, device="meta").stride()
        with _multicast(multicast):
            own = _SymmetricMemory.empty_strided_p2p(shape, strides, dtype, self._device)
            # It never frees its few bytes of pointers, which pin a block of the stream's own pool.
            with torch.cuda.stream(torch.cuda.default_stream()):
                _rendezvous_counts[multicast] += 1
                handle = rendezvous(own, self._group)
        views = [handle.get_buffer(rank, shape, dtype) for rank in range(self._group.size())]
        buffer = SymmetricBuffer(views, own, multicast=bool(handle.multicast_ptr))
        self._held.append((buffer, handle))
        return buffer

    def close(self) -> None:
        """Any view that survived would pin its allocation, so each is emptied where it stands."""
        held, self._held = self._held, []
        with ExitStack() as undo:  # the newest first, and each even if another raises
            for buffer, _ in held:
                for view in buffer.own, *buffer.views:
                    undo.callback(view.set_)  # type: ignore[arg-type]

    def _try_a_sum(self, check: CollectiveCheck) -> str | None:
        """With an IOMMU or in a virtual machine, peer access can be reported and lose its writes.

        Each rank writes its number into every rank's buffer, and then adds up all the buffers.
        """
        rank, size = self._group.rank(), self._group.size()
        views: list[Tensor] = []

        def clear() -> None:
            views.extend(self.allocate((_MOST_RANKS,), torch.float32).views)
            views[rank].zero_()

        def write() -> None:
            for view in views:
                view[rank].fill_(rank + 1)

        def add() -> None:
            if sum(view.sum().item() for view in views) != size * size * (size + 1) // 2:
                raise RuntimeError("a sum through it came out wrong")

        for step in clear, write, add:
            if failure := _first(check, _failure_of(step), "testing peer memory"):
                return failure
        self._proven = True
        return None


def _failure_of(step: Callable[[], None]) -> str:
    try:
        step()
        torch.cuda.current_stream().synchronize()
    except RuntimeError as error:
        return f"{BROKEN}: " + str(error).partition("\n")[0]
    return ""


def _first(check: CollectiveCheck, objection: str, occasion: str) -> str | None:
    return next(filter(None, check.exchange(objection, occasion).values()), None)


@contextmanager
def _multicast(wanted: bool) -> Iterator[None]:
    """torch binds every buffer to a multicast object, which fails on some NVSwitch machines."""
    if wanted or _NO_MULTICAST in os.environ:
        yield
        return
    os.environ[_NO_MULTICAST] = "1"
    try:
        yield
    finally:
        del os.environ[_NO_MULTICAST]
