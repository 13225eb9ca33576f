"""One of two ranks that share a GPU, running every case of one strategy and naming each first."""

import os

import torch
import torch.distributed as dist

from aserve.comm.all_reduce import ActivationSpec, AllReduce
from aserve.comm.collective_check import CollectiveCheck
from aserve.core.options import Options
from aserve.kernels.norm.reference import Norm
from aserve.kernels.suite import triton_kernels
from tests.tp.streams import OUTPUTS, check, make_terms, same_bits

SHAPES = [(64, torch.bfloat16), (256, torch.bfloat16), (896, torch.bfloat16)]
SHAPES += [(2880, torch.bfloat16), (101, torch.bfloat16), (64, torch.float32)]
TOKENS = [1, 8192, 3, 129, 1]


def expected_kernel(strategy, tokens, row_bytes):
    if strategy == "min_latency":
        return "oneshot" if tokens <= 128 else "twoshot"
    if strategy == "auto":
        return "oneshot" if tokens * row_bytes <= 4 << 20 else "nccl"
    if strategy == "symm_mem":
        shots = "one_shot_all_reduce" if tokens * row_bytes <= 1 << 18 else "two_shot_all_reduce_"
        return f"symm_mem.{shots}"
    return strategy


def run_case(reduce, rank, kernel, tokens, width, dtype, output):
    terms, residual, weight = make_terms(2, tokens, width, dtype, seed=tokens)
    fused = (residual, Norm(weight, 1e-5, output)) if output else (None, None)
    reduce.calls.clear()
    eager = reduce(terms[rank].clone(), *fused)
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(capture_error_mode="thread_local")
    replayed = reduce(terms[rank].clone(), *fused)
    graph.capture_end()
    assert reduce.calls == {kernel: 2}, reduce.calls
    graph.replay()
    check(eager, terms, *fused)
    assert same_bits(eager, replayed)
    for term in terms:
        term.neg_()
    graph.replay()
    check(replayed, terms, *fused)


def run_rank(rank, strategy, meeting, reports):
    os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
    device = torch.device("cuda", 0)
    torch.cuda.set_stream(torch.cuda.Stream(device))
    dist.init_process_group("nccl", init_method=f"file://{meeting}", rank=rank, world_size=2)
    group = dist.new_group([0, 1])
    collective_check = CollectiveCheck(group.get_group_store(), rank, range(2), [], patience=60)
    options = Options(tp=2, allreduce=strategy)
    for width, dtype in SHAPES:
        largest = ActivationSpec(max(TOKENS), width, dtype, device)
        reduce = AllReduce(options, group, largest, triton_kernels(), collective_check)
        for output in OUTPUTS:
            for tokens in TOKENS:
                reports.put(f"{tokens} tokens of {width} in {dtype}, output {output}")
                kernel = expected_kernel(strategy, tokens, width * dtype.itemsize)
                run_case(reduce, rank, kernel, tokens, width, dtype, output)
        torch.cuda.synchronize()
        collective_check.exchange("", "closing")
        reduce.close()
        reduce.close()
    reports.put(None)
