"""Replicas never talk to each other, so each works out its own part of the host."""

from types import SimpleNamespace

import pytest
import torch
from msgspec.structs import replace

from aserve.comm.hosts import HostInfo, thread_share
from aserve.core.errors import StartupError
from aserve.pp.stage import Stage
from aserve.pp.timeline import Timeline
from aserve.runner.memory import GIB, free_gpu_memory
from tests.workers.harness import toy_load

HOST = HostInfo("a", frozenset(range(16)), None)


@pytest.fixture
def open_stages(monkeypatch):
    """Each rank's device and how many ranks share it, on a host with four pretended GPUs."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setattr("aserve.pp.stage.Groups", lambda *_: SimpleNamespace(address="", close=int))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)

    def open_all(replicas, **options):
        load = toy_load(**{"device": "cuda"} | options)
        hosts = [HOST] * load.options.ranks
        stages = [
            Stage(replace(load, replica=replica, replicas=replicas), rank, hosts, Timeline(False))
            for replica in range(replicas)
            for rank in range(len(hosts))
        ]
        return [(stage.open().device, stage._sharers) for stage in stages]

    return open_all


def test_replicas_take_gpus_of_their_own(open_stages):
    assert open_stages(2, tp=2) == open_stages(4) == [(f"cuda:{n}", 1) for n in range(4)]
    with pytest.raises(StartupError, match="6 ranks on this host need a GPU each"):
        open_stages(3, pp=2)


def test_replicas_that_share_a_device_divide_it(open_stages):
    assert [count for _, count in open_stages(3, pp=2, share_gpu=True)] == [2, 2, 1, 1, 2, 2]
    assert open_stages(3, device="cpu") == [("cpu", 3)] * 3
    assert thread_share([HOST] * 2, 0, 16, replicas=4) == 2


def test_a_replaced_replica_gets_the_share_that_it_had(monkeypatch):
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: 0)
    rooms = []
    for free in 80, 44:  # before and after the other replica has taken its 36 GiB
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda free=free: (free * GIB, 80 * GIB))
        rooms.append(free_gpu_memory(0.9, sharers=2, replicas=2))
    assert rooms == [35 * GIB] * 2
