"""A rank's place in the pipeline: its device, its process groups and its links to its neighbours.

Every method runs on the device thread.
"""

import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

import torch

from aserve.comm.groups import Groups
from aserve.comm.hosts import HostInfo, thread_share
from aserve.core.launchers import place_on_host
from aserve.core.messages import Load
from aserve.core.placement import Mesh
from aserve.pooling.runner import PoolingRunner
from aserve.pp.activations import Activations
from aserve.pp.timeline import Timeline
from aserve.runner.device import choose_device, count_sharers
from aserve.runner.runner import Runner

OnProgress = Callable[[str, int, int], None]


class RankAddress(NamedTuple):
    device: str
    rendezvous: str  # the address of the process groups' store; only rank 0 gives one


class Stage:
    def __init__(self, load: Load, rank: int, hosts: list[HostInfo], timeline: Timeline) -> None:
        self.placement = Mesh.of(load.options).place(rank)
        self.path: dict[str, str] = {}
        self._load = load
        self._hosts = hosts
        self._timeline = timeline
        own = (hosts[rank].host, hosts[rank].gpus)
        # The ranks that see the same GPUs as this one, and so have to divide them.
        self._near = [each for each, info in enumerate(hosts) if (info.host, info.gpus) == own]
        self._sharers = 1
        self._link: Activations | None = None
        self._undo = ExitStack()

    def open(self) -> RankAddress:
        """Take a device and a share of the cores. Replicas take a host's GPUs one after another."""
        rank, load, near = self.placement.rank, self._load, len(self._near)
        first, local_ranks = place_on_host(load.replica, load.replicas, near)
        self._device = choose_device(load.options, first + self._near.index(rank), local_ranks)
        self._sharers = count_sharers(self._device, local_ranks)
        if "OMP_NUM_THREADS" not in os.environ:
            threads = torch.get_num_threads()
            self._undo.callback(torch.set_num_threads, threads)
            torch.set_num_threads(thread_share(self._hosts, rank, threads, local_ranks // near))
        self.path["threads"] = str(torch.get_num_threads())
        if len(self._hosts) == 1:
            return RankAddress(str(self._device), "")
        self._groups = Groups(self._hosts, rank)
        self._undo.callback(self._groups.close)
        return RankAddress(str(self._device), self._groups.address)

    def connect(self, addresses: list[RankAddress]) -> None:
        devices = [addresses[rank].device for rank in self._near]
        shared = len(set(devices)) < len(devices)
        self._groups.connect(addresses[0].rendezvous, self.placement, self._device, shared=shared)
        if self.placement.mesh.pp > 1:
            self._link = Activations(self._groups.world, self.placement, self._timeline)
            self._undo.callback(self._link.close)
            self._link.greet(self._device)
            self.path["activations"] = self._groups.backend

    def load_model(self, progress: OnProgress) -> Runner | PoolingRunner:
        runner = self._build_runner(progress)
        self._undo.callback(runner.close)
        return runner

    def close(self) -> None:
        """Undo everything in reverse order, each part even if the one before it raised."""
        self._undo.close()

    def _build_runner(self, progress: OnProgress) -> Runner | PoolingRunner:
        if self._load.pooling:
            return PoolingRunner(self._load, self._device, self._sharers, progress)
        lone = len(self._hosts) == 1
        return Runner(
            self._load,
            self.placement.rank,
            self._device,
            link=self._link,
            group=None if lone else self._groups.stage,
            spanning=None if lone else self._groups.spanning,
            sharers=self._sharers,
            progress=progress,
        )
