"""What a rank concludes from its machine: cgroups, interfaces, GPUs and their links."""

import math
import os
import socket
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest
import torch
import torch.distributed as dist

from aserve.comm import groups, hosts, symmetric
from aserve.comm.collective_check import CollectiveCheck
from aserve.comm.hosts import HostInfo, choose_interface, local_host_info, thread_share
from aserve.comm.symmetric import SymmetricBuffer, SymmetricMemory
from aserve.core import cgroups
from aserve.core.errors import StartupError
from aserve.core.host_memory import free_host_memory
from aserve.pp.timeline import Timeline

V2 = {
    "job/cpu.max": "250000 100000\n",
    "job/task/cpu.max": "max 100000\n",
    "job/memory.max": "1000\n",
    "job/memory.current": "900\n",
    "job/memory.stat": "anon 600\nfile 300\ninactive_file 200\nactive_file 100\n",
    "job/task/memory.max": "max\n",
}
V1 = {  # in a container, which is shown its own group as the topmost
    "cpu,cpuacct/cpu.cfs_quota_us": "250000\n",
    "cpu,cpuacct/cpu.cfs_period_us": "100000\n",
    "memory/memory.limit_in_bytes": "1000\n",
    "memory/memory.usage_in_bytes": "900\n",
    "memory/memory.stat": "inactive_file 7\ntotal_inactive_file 200\ntotal_active_file 100\n",
}
TWO_HOSTS = [HostInfo(name, frozenset(), None) for name in "ab"]


@pytest.mark.parametrize(
    ("membership", "files"),
    [("0::/job/task\n", V2), ("4:memory:/docker/1\n2:cpu,cpuacct:/docker/1\n", V1)],
)
def test_a_cgroups_limits_hold(tmp_path, monkeypatch, membership, files):
    for name, text in (files | {"own": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cgroups, "_MOUNT", tmp_path)
    monkeypatch.setattr(cgroups, "_MEMBERSHIP", tmp_path / "own")
    monkeypatch.setattr(cgroups, "_groups", cgroups._groups.__wrapped__)
    assert (local_host_info().quota, free_host_memory()) == (2.5, 400)
    (tmp_path / "own").write_text("1:pids:/\n")
    assert (cgroups.cpu_quota(), cgroups.memory_room()) == (math.inf, math.inf)


def test_ranks_divide_a_cpu_quota():
    info = HostInfo("a", frozenset(range(64)), None, quota=8.5)
    assert [thread_share([info] * ranks, 0, 64) for ranks in (1, 2, 16)] == [8, 4, 1]
    assert thread_share([info] * 2, 0, 64, replicas=2) == 2


@pytest.fixture
def interfaces(monkeypatch):
    named = {"lo": "127.0.0.1", "docker0": "172.17.0.1", "eth10": "10.0.0.10", "eth1": "10.0.0.1"}
    entries = {k: [SimpleNamespace(family=socket.AF_INET, address=v)] for k, v in named.items()}
    states = dict.fromkeys(named, SimpleNamespace(isup=True))
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: entries)
    monkeypatch.setattr(psutil, "net_if_stats", lambda: states)
    monkeypatch.setattr(hosts.socket, "gethostbyname", lambda _: "10.0.0.1")
    for name in "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME":
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    ("pattern", "name"),
    [("eth", "eth10"), ("=eth1", "eth1"), ("^docker,lo", "eth10"), ("^=docker0,eth10", "eth1")],
)
def test_nccls_variable_moves_the_rendezvous(interfaces, monkeypatch, pattern, name):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", pattern)
    assert choose_interface(TWO_HOSTS)[0] == name
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "ib")
    with pytest.raises(StartupError, match="one of: lo, docker0"):
        choose_interface(TWO_HOSTS)


def test_nccl_is_told_the_interface_of_the_host_name(interfaces):
    made = groups.Groups(TWO_HOSTS, 1)
    assert [os.environ[f"{name}_SOCKET_IFNAME"] for name in ("GLOO", "NCCL")] == ["eth1", "=eth1"]
    made.close()


def test_tasks_that_each_see_a_gpu_0_differ_by_its_uuid(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    uuids = iter("aab")
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid=next(uuids))
    )
    first, same, other = (local_host_info(gpus=True) for _ in range(3))
    assert first == same != other


def obstacles(monkeypatch, size, *, mapped=True, linked=True, **asked):
    """What each rank finds, with ranks as threads and host memory in the place of a GPU's."""
    for name, stand_in in dict(
        device_count=lambda: size,
        get_device_properties=lambda index: SimpleNamespace(uuid=index),
        can_device_access_peer=lambda *_: True,
        current_stream=lambda: SimpleNamespace(synchronize=lambda: None),
    ).items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(symmetric, "all_on_nvlink", lambda _: linked)
    store, parts = dist.HashStore(), torch.full((size, 8), 9.0)

    def rank(index):
        group = SimpleNamespace(size=lambda: size, rank=lambda: index)
        memory = SymmetricMemory(group, torch.device("cuda", index))
        views = [p if mapped or n == index else torch.zeros(8) for n, p in enumerate(parts)]
        memory.allocate = lambda *_: SymmetricBuffer(views, views[index], False)
        return memory.obstacle(CollectiveCheck(store, index, range(size), [], 30), **asked)

    with ThreadPoolExecutor(size) as threads:
        (found,) = set(threads.map(rank, range(size)))
    return found


def test_peer_memory_is_used_only_where_it_works_and_is_fast(monkeypatch):
    monkeypatch.delenv("NCCL_P2P_DISABLE", raising=False)
    assert obstacles(monkeypatch, 3, nvlink=True) is None
    assert "came out wrong" in obstacles(monkeypatch, 3, mapped=False)
    assert "no NVLink" in obstacles(monkeypatch, 3, linked=False, nvlink=True)
    assert obstacles(monkeypatch, 3, linked=False) is None
    assert obstacles(monkeypatch, 2, linked=False, nvlink=True) is None
    monkeypatch.setenv("NCCL_P2P_DISABLE", "1")
    assert obstacles(monkeypatch, 2) == "NCCL_P2P_DISABLE is set"


def test_ranks_that_torch_counts_differently_do_not_wait_for_each_other(monkeypatch):
    class Counts:
        """As in a pool of three, of which the first two ranks have served a model."""

        earlier = iter([2, 2, 0])

        def __getitem__(self, multicast):
            return 0 if multicast else next(self.earlier)

    monkeypatch.delenv("NCCL_P2P_DISABLE", raising=False)
    monkeypatch.setattr(symmetric, "_rendezvous_counts", Counts())
    assert "in different groups" in obstacles(monkeypatch, 3)


def test_multicast_is_set_up_only_for_a_buffer_that_asks_for_it(monkeypatch):
    def rendezvous(own, group):
        disabled = "TORCH_SYMM_MEM_DISABLE_MULTICAST" in os.environ
        return SimpleNamespace(multicast_ptr=not disabled, get_buffer=lambda *_: own)

    native = SimpleNamespace(empty_strided_p2p=lambda shape, *_: torch.zeros(shape))
    monkeypatch.setattr("torch.distributed._symmetric_memory.rendezvous", rendezvous)
    monkeypatch.setattr("torch._C._distributed_c10d._SymmetricMemory", native)
    monkeypatch.setattr(torch.cuda, "default_stream", lambda: None)
    monkeypatch.setattr(symmetric, "_rendezvous_counts", counts := Counter())
    memory = SymmetricMemory(SimpleNamespace(size=lambda: 2), torch.device("cpu"))
    assert not memory.allocate((8,), torch.float32).multicast
    assert memory.allocate((8,), torch.float32, multicast=True).multicast
    assert counts == {False: 1, True: 1}


def test_a_step_counts_as_busy_before_it_ends():
    timeline = Timeline(traced=False)
    with timeline.doing("compute", "cpu"):
        threading.Event().wait(0.01)
        assert (during := timeline.busy_seconds) >= 0.01
    assert during <= timeline.busy_seconds == timeline.busy_seconds
