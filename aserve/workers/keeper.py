"""Runs one command on a host, and ends only once all that the command started has ended.

The first line of standard input describes the command. The end of standard input, which comes
however the frontend or the connection to it is lost, kills it.
"""

import os
import select
import socket
import subprocess
import sys
import time
from contextlib import suppress

import psutil
from msgspec import Struct, json

from aserve.core.launchers import adopt_orphans, die_with_parent, without_launcher
from aserve.workers.processes import kill, until_dead

_POLL_SECONDS = 0.02
_PING_SECONDS = 5.0


class KeeperJob(Struct):
    command: list[str]
    environment: dict[str, str]
    folder: str
    frontend: str  # its IPv4 address


def address_towards(host: str) -> str:
    """This machine's address on the route to a host. Connecting a datagram socket sends nothing."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 9))
        return str(probe.getsockname()[0])


def main() -> int:
    job = json.decode(sys.stdin.buffer.readline(), type=KeeperJob)
    adopt_orphans()
    child = subprocess.Popen(
        job.command,
        env=_interface_settings(job.frontend) | without_launcher() | job.environment,
        cwd=job.folder if os.path.isdir(job.folder) else None,
        stdin=subprocess.DEVNULL,
        preexec_fn=die_with_parent,
    )
    pinged = time.monotonic()
    with suppress(BrokenPipeError):
        while child.poll() is None and not select.select([sys.stdin], [], [], _POLL_SECONDS)[0]:
            if time.monotonic() > pinged + _PING_SECONDS:  # only traffic shows sshd a lost peer
                os.write(sys.stdout.fileno(), b"\n")
                pinged = time.monotonic()
    while processes := psutil.Process().children(recursive=True):
        kill(processes)
        for pause in until_dead(processes, float("inf")):
            time.sleep(pause)
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
    return 0


def _interface_settings(frontend: str) -> dict[str, str]:
    """MPI and gloo would take the first interface, which may be a container bridge."""
    own = address_towards(frontend)
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == own for entry in entries):
            return {"FI_TCP_IFACE": name, "GLOO_SOCKET_IFNAME": name}
    return {}


if __name__ == "__main__":
    sys.exit(main())
