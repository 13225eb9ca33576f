"""Expert-parallel ranks as threads of one process, over gloo, whose timeout ends any wait."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch
import torch.distributed as dist
from triton.runtime.interpreter import GridExecutor

from aserve.comm.expert_group import ExpertParallelGroup
from aserve.core.placement import Mesh
from aserve.kernels.dispatch import triton as kernels
from aserve.layers.partition import Partition
from aserve.moe.share import share_experts

CPU, SECONDS = torch.device("cpu"), 120
_interpret, _INTERPRETER = GridExecutor.__call__, threading.Lock()


class Ranks:
    def __init__(self, monkeypatch, dp, tp=1):
        self.count, self.mesh = dp * tp, Mesh(dp=dp, tp=tp, ep=dp * tp)
        self.buffers, allocated = {}, Counter()
        self._store = dist.HashStore()

        def shared(group, shape, dtype, fill=0):  # threads can all address plain tensors
            allocated[group] += 1
            parts = [torch.full(shape, fill, dtype=dtype) for _ in group.ranks]
            return self.buffers.setdefault(allocated[group], parts)

        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
        monkeypatch.setattr(ExpertParallelGroup, "shared", shared)
        monkeypatch.setattr(ExpertParallelGroup, "memory_obstacle", lambda _: None)
        # Triton's interpreter runs one kernel at a time, so a kernel cannot wait for another.
        meeting = threading.Barrier(self.count, timeout=SECONDS)
        monkeypatch.setattr(kernels, "barrier", lambda _: meeting.wait())
        monkeypatch.setattr(GridExecutor, "__call__", _interpret_alone)

    def each(self, work):
        """What `work(rank)` returns on each rank."""
        with ThreadPoolExecutor(self.count) as threads:
            return list(threads.map(work, range(self.count)))

    def connect(self, rank):
        gloo = dist.ProcessGroupGloo(self._store, rank, self.count, timedelta(seconds=SECONDS))
        group = dist.ProcessGroup(self._store, rank, self.count)
        group._register_backend(CPU, dist.ProcessGroup.BackendType.GLOO, gloo)
        return group

    def run(self, experts, work):
        """What `work(group, share)` returns on each rank."""

        def one(rank):
            place, mesh = self.mesh.place(rank), self.mesh
            partition = Partition(rank=place.tp_rank, group=place.group, tp=mesh.tp, ep=mesh.ep)
            group = ExpertParallelGroup(CPU, self.connect(rank), place, [], SECONDS)
            return work(group, share_experts(experts, partition))

        return self.each(one)


def _interpret_alone(*arguments, **options):
    with _INTERPRETER:
        return _interpret(*arguments, **options)
