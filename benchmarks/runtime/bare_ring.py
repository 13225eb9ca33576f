"""The floor under `pipeline.py`: the same sleeps and transfers by gloo alone, with no runtime.

python -m benchmarks.runtime.bare_ring
"""

import os
import statistics
import tempfile
import time

import torch
import torch.distributed as dist

from benchmarks.runtime.pipeline import STAGE_MS, STAGES
from benchmarks.runtime.sleeping_rank import HIDDEN


def stage(rank, size, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)
    world = dist.group.WORLD
    hidden = torch.zeros(1, HIDDEN // 2)
    slept, added = hidden.numpy()[0], []
    for _ in range(200):
        began, slept[0] = time.perf_counter(), 0
        if rank:
            world.recv([hidden], rank - 1, 0).wait()
        started = time.perf_counter()
        time.sleep(STAGE_MS / 1000)
        slept[0] += time.perf_counter() - started
        world.send([hidden.clone()], (rank + 1) % size, 0).wait()
        if not rank:
            world.recv([hidden], size - 1, 0).wait()
            added.append(time.perf_counter() - began - slept[0])
    if not rank:
        print(f"gloo alone: {statistics.median(added) / size * 1000:.3f} ms added a hop")
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(stage, (STAGES, folder), STAGES)
