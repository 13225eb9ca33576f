"""Where the ranks sit, and what follows from that: their threads and the network between them."""

import math
import os
import socket
from contextlib import suppress

import psutil
from msgspec import Struct

from aserve.core.cgroups import cpu_quota
from aserve.core.errors import StartupError


class HostInfo(Struct, frozen=True):
    host: str
    cores: frozenset[int]
    gpus: str | None  # a batch system may show each rank its own
    quota: float = math.inf  # in cores, for all the ranks of a container together


def local_host_info(gpus: bool = False) -> HostInfo:
    """With `gpus` it starts CUDA: ranks that each call their own GPU 0 differ only by its UUID."""
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if gpus:
        from torch import cuda

        count = cuda.device_count() if cuda.is_available() else 0
        visible = repr([visible, *(str(cuda.get_device_properties(n).uuid) for n in range(count))])
    return HostInfo(socket.gethostname(), frozenset(cores), visible, cpu_quota())


def thread_share(hosts: list[HostInfo], rank: int, threads: int, replicas: int = 1) -> int:
    """This rank's part of the `threads` that it would take if it were alone.

    `hosts` lists one replica's ranks. Every replica has as many on the same cores.
    """
    own = hosts[rank]
    rivals = sum(info.host == own.host and bool(info.cores & own.cores) for info in hosts)
    share = min(threads, len(own.cores) or threads) // (max(1, rivals) * replicas)
    neighbours = sum(info.host == own.host for info in hosts) * replicas
    return max(1, int(min(share, own.quota / neighbours)))


def choose_interface(hosts: list[HostInfo]) -> tuple[str, str]:
    """The name and address that tensors travel by: loopback, unless the ranks span hosts."""
    up = {name for name, state in psutil.net_if_stats().items() if state.isup}
    addresses = {
        name: entry.address
        for name, entries in psutil.net_if_addrs().items()
        for entry in reversed(entries)
        if name in up and entry.family == socket.AF_INET
    }
    outward = [name for name, address in addresses.items() if not address.startswith("127.")]
    if len({info.host for info in hosts}) == 1:
        return "lo", "127.0.0.1"
    if named := os.environ.get("GLOO_SOCKET_IFNAME"):
        outward = [name for name in named.split(",") if name in addresses]
    elif pattern := os.environ.get("NCCL_SOCKET_IFNAME"):
        outward = named_for_nccl(pattern, outward if pattern.startswith("^") else [*addresses])
    elif len(outward) > 1:
        with suppress(OSError):
            own = socket.gethostbyname(socket.gethostname())
            outward.sort(key=lambda name: addresses[name] != own)
    if not outward:
        raise StartupError(
            f"{socket.gethostname()} has no IPv4 interface on which to reach the other hosts. "
            f"Set GLOO_SOCKET_IFNAME or NCCL_SOCKET_IFNAME to one of: {', '.join(addresses)}."
        )
    return outward[0], addresses[outward[0]]


def named_for_nccl(pattern: str, names: list[str]) -> list[str]:
    """NCCL takes a list of prefixes. After `=` they are whole names, and after `^` excluded."""
    exact = "=" in pattern[:2]
    listed = [word.partition(":")[0] for word in pattern.lstrip("^=").split(",") if word]
    found = [n for word in listed for n in names if n == word or (not exact and n.startswith(word))]
    return [name for name in names if name not in found] if pattern.startswith("^") else found
