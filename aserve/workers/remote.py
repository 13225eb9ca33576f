"""One launch of ranks on several hosts.

MPICH's launcher runs here, and only prints the command that each host is to run. A *cluster*, such
as ssh or Ray, has a keeper run it there. A keeper that has ended proves that its ranks have too.
"""

import asyncio
import hmac
import os
import secrets
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from typing import IO, Protocol

from msgspec import json

from aserve.core.errors import StartupError
from aserve.core.fork_safety import keep_from_forks
from aserve.core.launchers import (
    PLACE_VARIABLE,
    SECRET_VARIABLE,
    python_path,
    without_launcher,
)
from aserve.workers.host_list import HostShare
from aserve.workers.keeper import KeeperJob
from aserve.workers.launcher import DIE_SECONDS, LEAVE_SECONDS, Launcher
from aserve.workers.mpiexec import NETWORK_SETTINGS, find_hydra
from aserve.workers.processes import Pauses

# The frontend's settings that ranks on other hosts get. None of them is a credential.
_FORWARDED = (
    "ASERVE_MPI_PROGRESS_POLL_MS", "CUDA_HOME", "DG_", "FI_", "GLOO_", "LD_LIBRARY_PATH", "MPIR_",
    "NCCL_", "OMP_", "PYTORCH_", "TORCH", "TRITON_", "UCX_",
)  # fmt: skip


class Keeper(Protocol):
    def outcome(self) -> str | None:
        """None while it runs. Then what went wrong, which is empty if it just did its job."""

    def hang_up(self) -> None:
        """Have it end its ranks."""

    def abandon(self) -> None:
        """Stop waiting for it."""


class Cluster(Protocol):
    address: str  # of the frontend, as the ranks reach it
    advice: str  # for ranks that do not start in time

    def shares(self, replica: int) -> list[HostShare]: ...

    def start(self, share: HostShare, command: list[str], job: bytes) -> Keeper:
        """Run the keeper's command, and give it the job on its standard input."""


class RemoteLauncher(Launcher):
    """The ranks start at `connect`."""

    def __init__(self, cluster: Cluster, replica: int, program: tuple[str, ...]) -> None:
        super().__init__()
        self._cluster, self._replica, self._program = cluster, replica, program
        self._advice = cluster.advice
        self._secret = secrets.token_hex(16)
        self._callers: list[socket.socket] = []
        self._keepers: list[Keeper] = []

    @property
    def alive(self) -> bool:
        return super().alive and all(keeper.outcome() is None for keeper in self._keepers)

    async def connect(self) -> socket.socket:
        if self._listener is None:
            await self._start()
        return await super().connect()

    async def cause_of_death(self) -> str:
        deadline = time.monotonic() + LEAVE_SECONDS
        while self.alive and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.005)
        fault = next(filter(None, (keeper.outcome() for keeper in self._keepers)), None)
        return (
            fault or "a rank crashed, or it or its host was lost. The output above may say which."
        )

    def ending(self, *, gently: bool) -> Pauses:
        self.ended = True
        self._hang_up()
        if gently and self._connection is not None:
            yield from self._until_kept(LEAVE_SECONDS)
        for keeper in self._keepers:
            keeper.hang_up()
        yield from super().ending(gently=False)
        yield from self._until_kept(DIE_SECONDS)
        while self._keepers:
            self._keepers.pop().abandon()

    async def _start(self) -> None:
        cluster, shares = self._cluster, self._cluster.shares(self._replica)
        self._listener = socket.create_server((cluster.address, 0))
        self._listener.setblocking(False)
        keep_from_forks(self._listener.fileno())
        size, port = sum(share.ranks for share in shares), self._listener.getsockname()[1]
        # Mere labels, since it merges hosts of one name and looks for its own among them.
        labels = ",".join(f"{s.name}#{index}:{s.ranks}" for index, s in enumerate(shares))
        command = [find_hydra(), "-launcher", "manual", "-genvnone"]
        command += ["-localhost", cluster.address, "-hosts", labels, "-wdir", ".", "-n", str(size)]
        command += [*self._program, "call", str(size), cluster.address, str(port)]
        self._spawn(command, without_launcher(), stdout=subprocess.PIPE)
        assert self._child is not None and self._child.stdout is not None
        output = self._child.stdout
        try:
            async with asyncio.timeout(DIE_SECONDS):
                lines = [await asyncio.to_thread(output.readline) for _ in range(len(shares) + 1)]
        except TimeoutError:
            lines = [b""]
        if lines.pop().strip() != b"HYDRA_LAUNCH_END":
            raise StartupError(f"{command[0]} did not start. Its output above says why.")
        threading.Thread(target=_pass_on, args=[output], daemon=True).start()
        forwarded = {n: value for n, value in os.environ.items() if n.startswith(_FORWARDED)}
        keeper = ["env", f"PYTHONPATH={python_path()}", sys.executable, "-P", "-m"]
        for share, line in zip(shares, lines, strict=True):
            _, *proxy = os.fsdecode(line).split()
            own = {SECRET_VARIABLE: self._secret, PLACE_VARIABLE: f"{share.first},{share.total}"}
            job = KeeperJob(proxy, NETWORK_SETTINGS | forwarded | own, os.getcwd(), cluster.address)
            self._keepers.append(
                cluster.start(share, [*keeper, "aserve.workers.keeper"], json.encode(job) + b"\n")
            )

    def _accept(self) -> socket.socket | None:
        """Anyone on the network can call. Rank 0 is the caller that first says the secret."""
        assert self._listener is not None
        with suppress(BlockingIOError):
            self._callers.append(self._listener.accept()[0])
        secret = self._secret.encode()
        for caller in self._callers:
            with suppress(OSError):
                said = caller.recv(len(secret), socket.MSG_PEEK | socket.MSG_DONTWAIT)
                if hmac.compare_digest(said, secret):
                    caller.recv(len(secret))
                    self._callers.remove(caller)
                    self._dismiss_callers()
                    return caller
        return None

    def _hang_up(self) -> None:
        self._dismiss_callers()
        super()._hang_up()

    def _dismiss_callers(self) -> None:
        while self._callers:
            self._callers.pop().close()

    def _until_kept(self, seconds: float) -> Pauses:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and None in (each.outcome() for each in self._keepers):
            yield 0.005


def _pass_on(output: IO[bytes]) -> None:
    """What the ranks print, and the launcher's report of which one died."""
    with output:
        for line in output:
            print(os.fsdecode(line), end="", file=sys.stderr)
