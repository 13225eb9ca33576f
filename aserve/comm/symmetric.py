"""Memory that every rank of a group can address. It lies outside torch's caching allocator."""

import socket
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from aserve.comm.collective_check import CollectiveCheck

_MOST_RANKS = 8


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

    def obstacle(self, check: CollectiveCheck) -> str | None:
        """Why these ranks cannot map each other's memory, if so. All get the same answer."""
        if self._device.type != "cuda":
            return "the ranks run on the CPU"
        if self._group.size() > _MOST_RANKS:
            return f"there are more than {_MOST_RANKS} ranks in a stage"
        if len({*check.exchange(socket.gethostname(), "naming its host").values()}) > 1:
            return "a stage's ranks are on several hosts"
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
        return None

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> SymmetricBuffer:
        from torch._C._distributed_c10d import _SymmetricMemory
        from torch.distributed._symmetric_memory import rendezvous

        # The public `empty` draws on a pool that outlives the group and keeps its memory.
        strides = torch.empty(shape, device="meta").stride()
        own = _SymmetricMemory.empty_strided_p2p(shape, strides, dtype, self._device)
        # It never frees its few bytes of pointers, which pin a block of the stream's own pool.
        with torch.cuda.stream(torch.cuda.default_stream()):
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
