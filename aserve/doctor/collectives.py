"""Checks of what joins the ranks. Each runs the engine's own code against a known result."""

import statistics
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from aserve.comm.all_reduce import ActivationSpec, AllReduce
from aserve.comm.collective_check import CollectiveCheck
from aserve.comm.expert_group import ExpertParallelGroup
from aserve.comm.groups import Groups
from aserve.comm.hosts import HostInfo, choose_interface
from aserve.comm.symmetric import BROKEN, SymmetricMemory
from aserve.core.findings import Trouble
from aserve.core.options import Options, Strategy
from aserve.core.placement import Mesh
from aserve.core.sharding import split_evenly
from aserve.doctor.machine import versions
from aserve.kernels.experts.reference import Routing
from aserve.kernels.gemm.reference import GemmInput
from aserve.kernels.norm.reference import Norm, rms_norm
from aserve.kernels.suite import choose_kernels
from aserve.moe.dispatch import Dispatch, FixedAllToAll, VariableAllToAll, random_trial
from aserve.moe.share import ExpertShare
from aserve.runner.graphs import Graphs

if TYPE_CHECKING:
    from mpi4py import MPI

_WIDTH, _DTYPE = 4096, torch.bfloat16
_TOKENS = (1, 64, 512)
_RING_NUMBERS = 1 << 20  # 4 MiB, which no MPI sends without a handshake
_ROUNDING = 2**-5  # relative
_CALLS, _TIMINGS = 20, 3


def mpi(world: "MPI.Comm", hosts: list[HostInfo]) -> str:
    from mpi4py import MPI

    rank, size = world.Get_rank(), world.Get_size()
    numbers, received = np.arange(_RING_NUMBERS, dtype=np.int32), np.zeros(_RING_NUMBERS, np.int32)
    sent, times = numbers + rank, []
    for _ in range(_TIMINGS):
        began = time.perf_counter()
        world.Sendrecv(sent, (rank + 1) % size, recvbuf=received, source=(rank - 1) % size)
        times.append(time.perf_counter() - began)
    if len({*world.allgather(versions())}) > 1:
        advice = "Give every host the same Python environment."
        raise Trouble("FAIL", "the ranks run different software", advice)
    if not np.array_equal(received, numbers + (rank - 1) % size):
        raise Trouble("FAIL", "a message came out wrong")
    if MPI.Query_thread() < MPI.THREAD_FUNNELED:
        raise Trouble("FAIL", "it is built without threads", "Use pip's MPICH, or another build.")
    vendor, version = MPI.get_vendor()
    return (
        f"{vendor} {'.'.join(map(str, version))}, {size} ranks on "
        f"{len({each.host for each in hosts})} host(s). 4 MiB to the next rank: "
        + _duration(statistics.median(times))
    )


class Collectives:
    """Call `connect`, and then `peer_access`. A host's ranks form a stage, as they would to serve.

    No check raises between two collectives over a wrong result, for the other ranks would hang.
    """

    def __init__(
        self,
        world: "MPI.Comm",
        hosts: list[HostInfo],
        device: torch.device,
        timeout: float,
        *,
        shared: bool,
    ) -> None:
        self._world, self._hosts, self._device = world, hosts, device
        self._timeout, self._shared = timeout, shared
        self._rank, size = world.Get_rank(), len(hosts)
        each = min(Counter(info.host for info in hosts).values())
        even = size % each == 0 and all(
            info.host == hosts[rank // each * each].host for rank, info in enumerate(hosts)
        )
        tp = each if even and each > 1 else size
        self._placement = Mesh(pp=size // tp, tp=tp, ep=tp).place(self._rank)
        self._obstacle: str | None = "peer access failed"

    def connect(self) -> str:
        self._groups = groups = Groups(self._hosts, self._rank)
        address = self._world.bcast(groups.address)
        groups.connect(address, self._placement, self._device, shared=self._shared)
        assert groups.stage is not None
        self._stage, ranks = groups.stage, self._placement.tp_ranks
        store = self._stage.get_group_store()
        self._check = CollectiveCheck(store, self._rank, ranks, [], self._timeout / 2)
        x, wanted = self._terms(_TOKENS[-1], range(len(self._hosts)))
        dist.all_reduce(x)
        right = torch.equal(x, wanted)
        seconds = self._time(partial(dist.all_reduce, x))
        if not right:
            raise Trouble("FAIL", f"a sum over {groups.backend} came out wrong")
        sharing = ". They share a GPU, so these times say nothing of serving" * self._shared
        return (
            f"{groups.backend}, set up over {choose_interface(self._hosts)[0]}. All ranks add up "
            f"{x.nbytes >> 20} MiB in {_duration(seconds)}{sharing}"
        )

    def peer_access(self) -> str:
        with closing(SymmetricMemory(self._stage, self._device)) as memory:
            self._obstacle = obstacle = memory.obstacle(self._check)
            slow = obstacle or memory.obstacle(self._check, nvlink=True)
        if self._device.type != "cuda":
            raise Trouble("skip", "it needs GPUs")
        if obstacle and obstacle.startswith(BROKEN):
            raise Trouble("FAIL", obstacle)
        if slow:
            raise Trouble("warn", slow, "aserve will add up through NCCL, which decodes slower.")
        return f"{self._stage.size()} ranks read and write each other's memory"

    def all_reduce(self, strategy: Strategy) -> str:
        """With the residual add and the norm, as in a layer."""
        if self._obstacle and strategy not in ("auto", "nccl"):
            raise Trouble("skip", self._obstacle)
        options = Options(allreduce=strategy, stall_timeout=self._timeout)
        largest = ActivationSpec(_TOKENS[-1], _WIDTH, _DTYPE, self._device)
        kernels = choose_kernels(self._device, _DTYPE, compiled=False)
        reduce = AllReduce(options, self._stage, largest, kernels, self._check)
        norm = Norm(torch.ones(_WIDTH, dtype=_DTYPE, device=self._device), 1e-5)
        times, wrong = [], []
        for tokens in _TOKENS:
            x, summed = self._terms(tokens, self._placement.tp_ranks)
            residual = summed.flip(1)
            seconds = self._time(partial(reduce, x.clone(), residual, norm))
            times.append(f"{tokens}: {_duration(seconds)}")
            total, normed, *_ = reduce(x, residual, norm)  # last, to meet what replays left behind
            assert normed is not None
            wanted = rms_norm(summed + residual, norm.weight, norm.eps)
            if not (torch.equal(total, summed + residual) and normed.allclose(wanted, _ROUNDING)):
                wrong.append(tokens)
        watch = reduce.watch()
        self._settle()
        reduce.close()
        return _verdict(watch, wrong, times) + f". Runs {reduce.description}" * (strategy == "auto")

    def all_to_all(self) -> str:
        """Over all the ranks, on any hosts."""
        size = len(self._hosts)
        everyone = Mesh(tp=size, ep=size).place(self._rank)
        group = ExpertParallelGroup(self._device, self._groups.world, everyone, [], self._timeout)
        share, routing = _experts(self._rank, size)
        kind = FixedAllToAll if self._device.type == "cuda" else VariableAllToAll
        return self._dispatch(kind(group, share), share, routing)

    def peer_dispatch(self) -> str:
        if self._obstacle:
            raise Trouble("skip", self._obstacle)
        from aserve.moe.peer_dispatch import open_peer_dispatch

        patience, place = self._timeout / 2, self._placement
        share, routing = _experts(place.tp_rank, place.mesh.tp)
        group = ExpertParallelGroup(self._device, self._stage, place, [], patience)
        dispatch = open_peer_dispatch(group, share, routing, _form(_TOKENS[-1]), patience)
        if isinstance(dispatch, str):
            raise Trouble("FAIL", dispatch)
        return self._dispatch(dispatch, share, routing)

    def _dispatch(self, dispatch: Dispatch, share: ExpertShare, routing: Routing) -> str:
        whole = share._replace(spread=[range(routing.count)] * len(share.spread))
        times, wrong = [], []
        for tokens in _TOKENS:
            rows, choices, experts = random_trial(_form(tokens), routing, share, self._device)
            *_, all_experts = random_trial(_form(tokens), routing, whole, self._device)
            exchange = partial(dispatch.exchange, rows, choices, experts)
            times.append(f"{tokens}: {_duration(self._time(exchange))}")
            if not exchange().allclose(all_experts(GemmInput(rows), choices), _ROUNDING):
                wrong.append(tokens)
        watch = dispatch.watch()
        self._settle()
        return _verdict(watch, wrong, times)

    def _terms(self, tokens: int, ranks: range) -> tuple[Tensor, Tensor]:
        """This rank's term and the sum. BF16 adds small whole numbers exactly, in any order."""
        generator = torch.Generator().manual_seed(tokens)
        numbers = torch.randint(-2, 3, (tokens, _WIDTH), generator=generator)
        first = numbers.to(self._device, _DTYPE)
        summed = torch.zeros_like(first)
        for rank in ranks:
            summed += first.roll(rank, 1)
        return first.roll(self._rank, 1), summed

    def _time(self, work: Callable[[], object]) -> float:
        """Seconds for one call. On a GPU it is replayed from a CUDA graph, as in a step."""
        work()  # compiles
        calls, times = 1, []
        if self._device.type == "cuda":
            calls = 1 if self._shared else _CALLS  # on a shared GPU, each takes milliseconds
            self._settle()
            graphs, call = Graphs(), work
            graphs.capture(None, lambda: [call() for _ in range(calls)])
            work = partial(graphs.replay, None)
        for _ in range(_TIMINGS):
            self._settle()
            began = time.perf_counter()
            work()
            self._synchronize()
            times.append((time.perf_counter() - began) / calls)
        return statistics.median(times)

    def _settle(self) -> None:
        """Returns when every rank's device is idle."""
        self._synchronize()
        self._world.Barrier()

    def _synchronize(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize()


def _experts(rank: int, ranks: int) -> tuple[ExpertShare, Routing]:
    routing = Routing(count=8 * ranks, per_token=4)
    return ExpertShare(rank, split_evenly(routing.count, ranks), 1), routing


def _form(tokens: int) -> Tensor:
    return torch.empty(tokens, _WIDTH, dtype=_DTYPE, device="meta")


def _verdict(watch: Callable[[], None] | None, wrong: list[int], times: list[str]) -> str:
    if watch is not None:
        watch()
    if wrong:
        raise Trouble("FAIL", f"the result for {', '.join(map(str, wrong))} tokens came out wrong")
    return "right. By tokens, " + ", ".join(times)


def _duration(seconds: float) -> str:
    return f"{seconds * 1e6:.0f} us" if seconds < 1e-3 else f"{seconds * 1e3:.1f} ms"
