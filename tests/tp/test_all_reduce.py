"""The all-reduce kernels. They spin, so each test runs in processes that this one can kill."""

import multiprocessing
import os
import queue
import shutil
import subprocess
import sys
import typing

import pytest
import torch

from aserve.core.options import Strategy
from aserve.kernels.all_reduce.triton import all_reduce
from tests.tp.matrix import run_rank
from tests.tp.streams import make_workspaces

pytestmark = pytest.mark.gpu
CASE_SECONDS = 60  # with the imports and compiling


@pytest.mark.parametrize("strategy", typing.get_args(Strategy))
def test_every_fusion_and_size_on_two_processes(tmp_path, strategy):
    context = multiprocessing.get_context("spawn")
    reports = [context.Queue(), context.Queue()]
    ranks = [
        context.Process(target=run_rank, args=(rank, strategy, tmp_path / "meeting", reports[rank]))
        for rank in range(2)
    ]
    case = "start-up"
    try:
        for rank in ranks:
            rank.start()
        while case is not None:
            case, _ = (each.get(timeout=CASE_SECONDS) for each in reports)
    except queue.Empty:
        pytest.fail(f"{case} failed or hung")
    finally:
        for rank in ranks:
            rank.kill()


def run_streams(*arguments, under=()):
    command = [*under, sys.executable, "-m", "tests.tp.streams", *map(str, arguments)]
    queues = {"CUDA_DEVICE_MAX_CONNECTIONS": "32"}  # streams that share one would wait in turn
    run = subprocess.run(
        command, capture_output=True, text=True, timeout=240, env=os.environ | queues
    )
    assert run.returncode == 0 and "passed" in run.stdout, run.stdout + run.stderr
    return run.stdout


@pytest.mark.parametrize(("ranks", "calls"), [(3, 500), (4, 10_000), (8, 10_000)])
def test_ranks_as_streams(ranks, calls):
    run_streams(ranks, calls)


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("ranks", [4, 8])
def test_memcheck(ranks):
    sanitizer = ["compute-sanitizer", "--tool=memcheck", "--kernel-name", "kns=_all_reduce"]
    assert "ERROR SUMMARY: 0 errors" in run_streams(ranks, 40, under=sanitizer)


@pytest.mark.parametrize("two_shot", [False, True])
def test_a_rank_gives_up_on_a_peer_that_never_comes(two_shot):
    space, late = make_workspaces(2, 256, torch.bfloat16, patience=0.01)
    x = torch.ones(4, 256, dtype=torch.bfloat16, device="cuda")
    all_reduce(x, None, None, space, two_shot=two_shot)
    assert space.lanes[:4, 1].tolist() == [2] * 4
    for each in space, late, late:  # the late one must not take later sums for good ones
        all_reduce(x, None, None, each, two_shot=two_shot)
    assert late.lanes[:4, 1].tolist() == [1] * 4
