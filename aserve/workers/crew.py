"""One launch of rank processes: starting them, reaching rank 0, and making sure that they end."""

import asyncio
import os
import secrets
import select
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from aserve.core.errors import StartupError
from aserve.core.launchers import without_launcher
from aserve.core.wire import same_user

_CONNECT_SECONDS = 60.0
_LEAVE_SECONDS = 3.0
_DIE_SECONDS = 30.0  # a killed process can take seconds to give back a GPU's memory

# Each MPI reads its own settings and ignores the rest, so there is no need to tell them apart.
_MPI_SETTINGS = {
    "UCX_TLS": "self,sm",  # all ranks are on this host, so none need listen on a network
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
}


class Crew:
    def __init__(self) -> None:
        self._connection: socket.socket | None = None
        self._listener: socket.socket | None = None
        self._child: subprocess.Popen[bytes] | None = None
        self._ranks: dict[int, psutil.Process] = {}
        self._exits: dict[int, int] = {}  # a descriptor that becomes readable when its rank ends
        self._exit_order: select.epoll | None = None
        self.ended = False

    @classmethod
    def adopt(cls, descriptor: int) -> "Crew":
        """The ranks of the user's launcher. Rank 0 is this process's parent."""
        crew = cls()
        crew._connection = socket.socket(fileno=descriptor)
        crew._connection.set_inheritable(False)
        return crew

    @classmethod
    def launch(cls, size: int, program: tuple[str, ...]) -> "Crew":
        crew, environment = cls(), without_launcher()
        environment["PYTHONPATH"] = python_path()
        if size == 1:
            crew._connection, theirs = socket.socketpair()
            with theirs:
                command = [*program, "inherit", str(theirs.fileno())]
                crew._spawn(command, environment, theirs.fileno())
        else:
            name = f"aserve-{secrets.token_hex(16)}"
            command = [_find_mpiexec(), "-n", str(size), *program, "dial", str(size), name]
            crew._listener = socket.create_server("\0" + name, family=socket.AF_UNIX)
            crew._listener.setblocking(False)
            crew._exit_order = select.epoll()
            crew._spawn(command, _MPI_SETTINGS | environment)
        return crew

    @property
    def alive(self) -> bool:
        return not self.ended and (self._child is None or self._child.poll() is None)

    async def connect(self) -> socket.socket:
        deadline = time.monotonic() + _CONNECT_SECONDS
        while self._connection is None or self.ended:
            if not self.alive:
                raise StartupError(f"The ranks did not start: {await self.cause_of_death()}")
            if time.monotonic() > deadline:
                raise StartupError(
                    f"MPI did not start within {_CONNECT_SECONDS:g} s. Check that `mpiexec -n 2 "
                    "python -m mpi4py.bench helloworld` runs here, or set ASERVE_MPIEXEC."
                )
            assert self._listener is not None
            try:
                caller, _ = self._listener.accept()
            except BlockingIOError:
                await asyncio.sleep(0.01)
                continue
            if same_user(caller):
                self._connection = caller
                self._listener.close()
            else:
                caller.close()
        return self._connection

    def note(self, rank: int, pid: int) -> None:
        """Remember a rank's process, which its launcher's death would leave without a parent."""
        if self._exit_order is not None and rank not in self._ranks and not self.ended:
            with suppress(psutil.Error, OSError):
                self._ranks[rank] = psutil.Process(pid)
                self._exits[descriptor := os.pidfd_open(pid)] = rank
                self._exit_order.register(descriptor, select.EPOLLIN)

    def stopped(self) -> list[int]:
        """The processes that a signal has stopped."""
        return [each.pid for each in self._processes() if _status(each) == psutil.STATUS_STOPPED]

    async def cause_of_death(self) -> str:
        if self._child is None:
            return "the launcher's output says why."
        deadline = time.monotonic() + _LEAVE_SECONDS
        while self._child.poll() is None and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.005)
        # One rank's death brings down the rest, and epoll lists them in order of death.
        if self._exit_order is not None and not self.ended and (gone := self._exit_order.poll(0)):
            rank = self._exits[gone[0][0]]
            return f"rank {rank} (pid {self._ranks[rank].pid}) crashed or was killed."
        name, status = "mpiexec" if self._listener else "rank 0", self._child.returncode
        if status is None:
            return "the connection to rank 0 was lost."
        if status >= 0:
            return f"{name} exited with status {status}. Its output above says why."
        hint = " Memory may have run out." if -status == signal.SIGKILL else ""
        return f"{name} was ended by signal {-status} ({signal.strsignal(-status)}).{hint}"

    def ending(self, *, gently: bool) -> Iterator[float]:
        """Yields pauses until every process has gone, for a thread or a loop to sleep through."""
        processes, self.ended = self._processes(), True
        self._hang_up()
        if self._child is None:
            return
        if gently:
            yield from _until_dead(processes, _LEAVE_SECONDS)
        # The launcher comes last, so that it can remove its files.
        processes += self._processes()
        if self._listener is not None:
            _kill([each for each in processes if each.pid != self._child.pid])
            yield from _until_dead(processes, _LEAVE_SECONDS)
        _kill(processes)
        yield from _until_dead(processes, _DIE_SECONDS)
        self._child.poll()

    def _hang_up(self) -> None:
        """Rank 0 takes a closed socket as the order to go."""
        if self._connection is not None:
            with suppress(OSError):
                self._connection.shutdown(socket.SHUT_RDWR)  # copies of it may still be open
        for each in (self._connection, self._listener, self._exit_order):
            if each is not None:
                each.close()
        while self._exits:
            os.close(self._exits.popitem()[0])

    def _spawn(self, command: list[str], environment: dict[str, str], *descriptors: int) -> None:
        # In a session of their own, ranks do not hear the Ctrl-C that is meant for the front.
        self._child = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            pass_fds=descriptors,
            start_new_session=True,
        )

    def _processes(self) -> list[psutil.Process]:
        found = set(self._ranks.values())
        with suppress(psutil.Error):
            if self._child is not None and self._child.poll() is None:
                child = psutil.Process(self._child.pid)
                found |= {child, *child.children(recursive=True)}
        return list(found)


def python_path() -> str:
    """Ranks find the packages that this process found, however it came to find them."""
    return os.pathsep.join([*filter(None, sys.path), str(Path(__file__).parents[2])])


def _find_mpiexec() -> str:
    wanted = os.environ.get("ASERVE_MPIEXEC")
    # pip's MPICH comes with a launcher for one host, which unlike its usual one opens no port.
    local = not wanted and shutil.which("mpiexec.gforker", path=sysconfig.get_path("scripts"))
    if found := local or shutil.which(wanted := wanted or "mpiexec"):
        return found
    raise StartupError(
        f"Several ranks need MPI, and {wanted} was not found. Run `pip install mpich`, or set "
        "ASERVE_MPIEXEC to your MPI's launcher."
    )


def _status(process: psutil.Process) -> str:
    with suppress(psutil.Error):
        # A killed process shows as a zombie while its other threads still hold its memory.
        if process.is_running() and (
            process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
        ):
            return process.status()
    return psutil.STATUS_DEAD


def _kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


def _until_dead(processes: list[psutil.Process], seconds: float) -> Iterator[float]:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline and any(_status(p) != psutil.STATUS_DEAD for p in processes):
        yield 0.005
