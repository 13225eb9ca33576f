"""Two real ranks, of which one does not keep to the plan."""

import multiprocessing
import time

import pytest
import torch
import torch.distributed as dist

from aserve.core.capacity import CacheSizes
from aserve.core.errors import StartupError
from aserve.core.messages import Load
from aserve.core.model_config import read_model_config
from aserve.core.options import Options
from aserve.runner.runner import Runner


def start_rank(rank, folder, meeting, fault, reports):
    dist.init_process_group("gloo", init_method=f"file://{meeting}", rank=rank, world_size=2)
    config, faulty = read_model_config(folder), fault if rank == 1 else None
    options = Options(tp=2, stall_timeout=6, shard_all_unprocessed=faulty == "another plan")
    load = Load(model="", folder=str(folder), config=config, options=options, tokenizer_size=259)
    runner = Runner(load, rank, torch.device("cpu"), group=dist.group.WORLD)
    if faulty == "a layer short":
        runner._sharded.model.layers.pop()
        runner._sharded.model._held = range(3)
        runner._sharded.cache_layout.places.pop()
    dist.barrier()
    try:
        if faulty != "absent":
            runner.start(CacheSizes(4, 4))
    except StartupError as error:
        reports[rank].put(str(error))
    time.sleep(60)


@pytest.mark.parametrize(
    ("fault", "named"),
    [
        ("another plan", "all-gather of 6 at model.layers.0.block_sparse_moe.router"),
        ("a layer short", "should be all-reduce + norm of 64 at model.layers.3.input_layernorm"),
        ("absent", "did not come to all-reduce of 64 at model.embed_tokens"),
    ],
)
def test_the_other_rank_names_it_and_the_collective(checkpoint, tmp_path, fault, named):
    context = multiprocessing.get_context("forkserver")  # which imports torch once for all cases
    context.set_forkserver_preload(["aserve.runner.runner"])
    reports = [context.Queue(), context.Queue()]
    arguments = (checkpoint("granitemoe"), tmp_path / "meeting", fault, reports)
    ranks = [context.Process(target=start_rank, args=(rank, *arguments)) for rank in range(2)]
    try:
        for rank in ranks:
            rank.start()
        report = reports[0].get(timeout=90)
    finally:
        for rank in ranks:
            rank.kill()
    assert report.startswith("Rank 1 ") and named in report
