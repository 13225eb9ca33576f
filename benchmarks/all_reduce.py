"""Time the all-reduce, add and norm of hidden 4096 in BF16, inside CUDA graphs.

python -m benchmarks.all_reduce                             ranks as streams of one GPU
torchrun --nproc-per-node 8 -m benchmarks.all_reduce        every strategy, a GPU to a rank
"""

import os
import statistics
import time
import typing
from functools import partial

import torch
import torch.distributed as dist

from aserve.comm.all_reduce import ActivationSpec, AllReduce
from aserve.comm.collective_check import CollectiveCheck
from aserve.core.options import Options, Strategy
from aserve.kernels.all_reduce.triton import all_reduce
from aserve.kernels.norm.reference import Norm
from aserve.kernels.suite import triton_kernels
from tests.tp.streams import load_kernels, make_terms, make_workspaces

WIDTH, DTYPE = 4096, torch.bfloat16
add_norm = triton_kernels().add_norm


def microseconds(works, calls=1000):
    """The median time of a call, with each of `works` in a graph on its own stream."""
    graphs = {torch.cuda.Stream(): torch.cuda.CUDAGraph() for _ in works}
    for (stream, graph), work in zip(graphs.items(), works, strict=True):
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            for _ in range(calls):
                work()
    times = []
    for _ in range(7):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(3):
            for stream, graph in graphs.items():
                with torch.cuda.stream(stream):
                    graph.replay()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / (3 * calls))
    return 1e6 * statistics.median(times)


def unfused(x, residual, norm, space):
    summed = all_reduce(x, None, None, space, two_shot=False).total
    return add_norm(summed + residual, None, norm)


def half_fused(x, residual, norm, space):
    return add_norm(all_reduce(x, None, None, space, two_shot=False).total, residual, norm)


def on_streams():
    ways = {
        "one-shot": partial(all_reduce, two_shot=False),
        "two-shot": partial(all_reduce, two_shot=True),
        "two launches": half_fused,
        "three launches": unfused,
    }
    print("ranks tokens", *(f"{name:>15}" for name in ways))
    for ranks in 2, 4, 8:
        for tokens in 1, 16:
            terms, residual, weight = make_terms(ranks, tokens, WIDTH, DTYPE, seed=0)
            norm, spaces = Norm(weight, 1e-5), make_workspaces(ranks, WIDTH, DTYPE)
            load_kernels(ranks, residual, weight)
            add_norm(residual + residual, None, norm), add_norm(residual, residual, norm)
            pairs = list(zip(terms, spaces, strict=True))
            times = [
                microseconds([partial(way, x, residual, norm, space) for x, space in pairs], 200)
                for way in ways.values()
            ]
            assert not any(space.lanes[:, 1].any() for space in spaces), "a rank gave up"
            print(f"{ranks:5} {tokens:6}", *(f"{each:12.2f} us" for each in times), flush=True)


def on_gpus():
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.cuda.set_device(device)
    dist.init_process_group("nccl")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    check = CollectiveCheck(
        dist.group.WORLD.get_group_store(), rank, range(ranks), [], patience=120
    )
    sizes = [1, 16, 128, 512, 4096]
    largest = ActivationSpec(max(sizes), WIDTH, DTYPE, device)
    for strategy in typing.get_args(Strategy):
        options = Options(allreduce=strategy)
        reduce = AllReduce(options, dist.group.WORLD, largest, triton_kernels(), check)
        for tokens in sizes:
            (x,), residual, weight = make_terms(1, tokens, WIDTH, DTYPE, seed=rank)
            work = partial(reduce, x, residual, Norm(weight, 1e-5))
            work()
            time_taken = microseconds([work], int(os.environ.get("CALLS", 50)))
            if rank == 0:
                print(f"{strategy:12} {tokens:5} tokens {time_taken:9.1f} us", flush=True)
        check.exchange("", "closing")
        reduce.close()
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")  # a hardware queue for each stream
    on_gpus() if "LOCAL_RANK" in os.environ else on_streams()
