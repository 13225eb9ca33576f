"""The process groups of one model. They are made after its ranks are known, and end with it."""

import os
import socket
from contextlib import ExitStack
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from aserve.comm.hosts import HostInfo, choose_interface
from aserve.core.placement import Placement

_RENDEZVOUS = timedelta(seconds=60)
# A stage may wait as long as the one before it computes. The frontend knows when that is a stall.
_TRANSFER = timedelta(days=1)


class Groups:
    def __init__(self, hosts: list[HostInfo], rank: int) -> None:
        self.backend = ""
        # This stage's ranks, if there are several: in this data-parallel group, and in all groups.
        self.stage: dist.ProcessGroup | None = None
        self.spanning: dist.ProcessGroup | None = None
        self.address = ""  # of the rendezvous, on rank 0
        self._rank, self._size = rank, len(hosts)
        self._undo = ExitStack()
        self._store: TCPStore | None = None
        interface, own_address = choose_interface(hosts)
        self._default("GLOO_SOCKET_IFNAME", interface)
        self._default("NCCL_SOCKET_IFNAME", f"={interface}")  # without `=` it is a prefix
        if rank == 0:
            self._serve_store(own_address)

    def connect(
        self, address: str, placement: Placement, device: torch.device, *, shared: bool
    ) -> None:
        self.backend = "nccl" if device.type == "cuda" else "gloo"
        if shared and self.backend == "nccl":
            # NCCL refuses two ranks on a GPU unless it takes them for different hosts.
            self._default("NCCL_HOSTID", f"aserve-rank-{self._rank}")
            self._default("NCCL_IB_DISABLE", "1")
            self._default("TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES", "1")
        if self._store is None:
            host, _, port = address.rpartition(":")
            self._store = TCPStore(host, int(port), timeout=_RENDEZVOUS)
        dist.init_process_group(
            self.backend,
            store=self._store,
            rank=self._rank,
            world_size=self._size,
            timeout=_TRANSFER,
        )
        self._undo.callback(dist.destroy_process_group)
        mesh = placement.mesh
        if mesh.tp > 1:
            self.stage, _ = dist.new_subgroups(mesh.tp, timeout=_TRANSFER)
        if mesh.dp > 1:
            stages = [mesh.stage_ranks(stage) for stage in range(mesh.pp)]
            self.spanning, _ = dist.new_subgroups_by_enumeration(stages, timeout=_TRANSFER)

    @property
    def world(self) -> dist.ProcessGroup:
        assert dist.group.WORLD is not None
        return dist.group.WORLD

    def close(self) -> None:
        self.stage = self.spanning = self._store = None
        self._undo.close()

    def _serve_store(self, host: str) -> None:
        # Left to itself, the store would listen on every interface.
        listener = socket.create_server((host, 0))
        port = listener.getsockname()[1]
        self._store = TCPStore(
            host,
            port,
            is_master=True,
            timeout=_RENDEZVOUS,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        self.address = f"{host}:{port}"

    def _default(self, name: str, value: str) -> None:
        if name not in os.environ:
            os.environ[name] = value
            self._undo.callback(os.environ.pop, name)
