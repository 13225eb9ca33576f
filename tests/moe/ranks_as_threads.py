"""Expert-parallel ranks as threads of one process, over gloo, whose timeout ends any wait."""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch
import torch.distributed as dist

from aserve.comm.expert_group import ExpertParallelGroup
from aserve.core.placement import Mesh
from aserve.kernels.dispatch import triton as kernels
from aserve.layers.partition import Partition
from aserve.moe.share import share_experts

SECONDS = 60


class ThreadGroup(ExpertParallelGroup):
    """Peer memory is plain tensors, which threads can all address."""

    def __init__(self, ranks, rank):
        backend = dist.ProcessGroupGloo(ranks.store, rank, ranks.count, timedelta(seconds=SECONDS))
        group = dist.ProcessGroup(ranks.store, rank, ranks.count)
        group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, backend)
        super().__init__(torch.device("cpu"), group, ranks.mesh.place(rank), [], SECONDS)
        self._buffers, self._allocated = ranks.buffers, 0

    def memory_obstacle(self):
        return None

    def shared(self, shape, dtype, fill=0):
        self._allocated += 1
        parts = [torch.full(shape, fill, dtype=dtype) for _ in self.ranks]
        return self._buffers.setdefault(self._allocated, parts)


class Ranks:
    def __init__(self, monkeypatch, dp, tp=1):
        self.count, self.mesh = dp * tp, Mesh(dp=dp, tp=tp, ep=dp * tp)
        self.store, self.buffers = dist.HashStore(), {}
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
        # Triton's interpreter runs one kernel at a time, so a kernel cannot wait for another.
        meeting, interpreter = threading.Barrier(self.count, timeout=SECONDS), threading.Lock()
        monkeypatch.setattr(kernels, "barrier", lambda _: meeting.wait())
        for name in "send_tokens", "return_sums", "add_sums":
            monkeypatch.setattr(kernels, name, _holding(interpreter, _ORIGINAL[name]))

    def run(self, experts, work):
        """What `work(group, share)` returns on each rank."""

        def one(rank):
            place, mesh = self.mesh.place(rank), self.mesh
            partition = Partition(rank=place.tp_rank, group=place.group, tp=mesh.tp, ep=mesh.ep)
            return work(ThreadGroup(self, rank), share_experts(experts, partition))

        with ThreadPoolExecutor(self.count) as threads:
            return list(threads.map(one, range(self.count)))


_ORIGINAL = dict(vars(kernels))


def _holding(lock, function):
    def locked(*arguments):
        with lock:
            return function(*arguments)

    return locked
