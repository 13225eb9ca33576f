"""Where the ranks sit, and what follows from that: their threads and the network between them."""

import os
import socket
from contextlib import suppress

import psutil
from msgspec import Struct

from aserve.core.errors import StartupError


class Seat(Struct, frozen=True):
    host: str
    cores: frozenset[int]
    gpus: str | None  # a batch system may show each rank its own


def take_seat() -> Seat:
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
    return Seat(socket.gethostname(), frozenset(cores), os.environ.get("CUDA_VISIBLE_DEVICES"))


def thread_share(seats: list[Seat], rank: int, threads: int) -> int:
    """This rank's part of the `threads` that it would take if it were alone."""
    own = seats[rank]
    rivals = sum(seat.host == own.host and bool(seat.cores & own.cores) for seat in seats)
    return max(1, min(threads, len(own.cores) or threads) // max(1, rivals))


def choose_interface(seats: list[Seat]) -> tuple[str, str]:
    """The name and address that tensors travel by: loopback, unless the ranks span hosts."""
    up = {name for name, state in psutil.net_if_stats().items() if state.isup}
    addresses = {
        name: entry.address
        for name, entries in psutil.net_if_addrs().items()
        for entry in reversed(entries)
        if name in up and entry.family == socket.AF_INET
    }
    outward = [name for name, address in addresses.items() if not address.startswith("127.")]
    if len({seat.host for seat in seats}) == 1:
        return "lo", "127.0.0.1"
    if named := os.environ.get("GLOO_SOCKET_IFNAME"):
        outward = [name for name in named.split(",") if name in addresses]
    elif len(outward) > 1:
        with suppress(OSError):
            own = socket.gethostbyname(socket.gethostname())
            outward.sort(key=lambda name: addresses[name] != own)
    if not outward:
        raise StartupError(
            f"{socket.gethostname()} has no IPv4 interface on which to reach the other hosts. "
            f"Set GLOO_SOCKET_IFNAME to one of: {', '.join(addresses)}."
        )
    return outward[0], addresses[outward[0]]
