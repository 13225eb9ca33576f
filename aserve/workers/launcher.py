"""One launch of rank processes: starting them, reaching rank 0, and making sure that they end."""

import asyncio
import atexit
import os
import secrets
import select
import signal
import socket
import subprocess
import time
from contextlib import ExitStack, suppress

import psutil

from aserve.core.errors import StartupError
from aserve.core.fork_safety import keep_from_forks
from aserve.core.launchers import python_path, without_launcher
from aserve.core.wire import same_user
from aserve.workers.mpiexec import FORKER, SETTINGS, find_mpiexec
from aserve.workers.processes import Pauses, kill, kill_on_close, status, until_dead

_CONNECT_SECONDS = 60.0
LEAVE_SECONDS = 3.0
DIE_SECONDS = 30.0  # a killed process can take seconds to give back a GPU's memory


class Launcher:
    def __init__(self) -> None:
        self._connection: socket.socket | None = None
        self._listener: socket.socket | None = None
        self._child: subprocess.Popen[bytes] | None = None
        self._launcher_tidies = False  # it has files to remove, so it must outlive its ranks
        self._undo = ExitStack()  # of descriptors, once the processes have gone
        self._parent: list[psutil.Process] = []  # rank 0, if it started this process
        self._ranks: dict[int, psutil.Process] = {}
        self._exits: dict[int, int] = {}  # a descriptor that becomes readable when its rank ends
        self._exit_order: select.epoll | None = None
        self._advice = (
            "Check that `mpiexec -n 2 python -m mpi4py.bench helloworld` runs here, or set "
            "ASERVE_MPIEXEC."
        )
        self.ended = False

    @classmethod
    def adopt(cls, descriptor: int) -> "Launcher":
        """The ranks of the user's launcher. Rank 0 is this process's parent."""
        launcher = cls()
        launcher._connection = socket.socket(fileno=descriptor)
        launcher._connection.set_inheritable(False)
        keep_from_forks(descriptor)
        launcher._parent = psutil.Process().parents()[:1]
        return launcher

    @classmethod
    def launch(cls, size: int, program: tuple[str, ...]) -> "Launcher":
        launcher, environment = cls(), without_launcher()
        environment["PYTHONPATH"] = python_path()
        if size == 1:
            launcher._connection, theirs = socket.socketpair()
            keep_from_forks(launcher._connection.fileno())
            with theirs:
                command = [*program, "inherit", str(theirs.fileno())]
                launcher._spawn(command, environment, theirs.fileno())
        else:
            name = f"aserve-{secrets.token_hex(16)}"
            command = [find_mpiexec(), "-n", str(size), *program, "dial", str(size), name]
            launcher._listener = socket.create_server("\0" + name, family=socket.AF_UNIX)
            launcher._listener.setblocking(False)
            keep_from_forks(launcher._listener.fileno())
            launcher._exit_order = launcher._undo.enter_context(select.epoll())
            launcher._launcher_tidies = not command[0].endswith(FORKER)
            launcher._spawn(command, SETTINGS | environment)
        return launcher

    @property
    def alive(self) -> bool:
        if self.ended or self.first_to_die() is not None:
            return False
        return self._child is None or self._child.poll() is None

    async def connect(self) -> socket.socket:
        deadline = time.monotonic() + _CONNECT_SECONDS
        while self._connection is None or self.ended:
            if not self.alive:
                raise StartupError(f"The ranks did not start: {await self.cause_of_death()}")
            if time.monotonic() > deadline:
                waited = f"MPI did not start within {_CONNECT_SECONDS:g} s."
                raise StartupError(f"{waited} {self._advice}")
            assert self._listener is not None
            if caller := self._accept():
                self._connection = caller
                keep_from_forks(caller.fileno())
                self._listener.close()
            else:
                await asyncio.sleep(0.01)
        return self._connection

    def note(self, rank: int, pid: int) -> None:
        """Remember a rank's process, which its launcher's death would leave without a parent."""
        if self._exit_order is not None and rank not in self._ranks and not self.ended:
            with suppress(psutil.Error, OSError):
                self._ranks[rank] = psutil.Process(pid)
                self._exits[descriptor := os.pidfd_open(pid)] = rank
                self._undo.callback(os.close, descriptor)
                self._exit_order.register(descriptor, select.EPOLLIN)

    def stopped(self) -> list[int]:
        """The processes that a signal has stopped."""
        return [each.pid for each in self._processes() if status(each) == psutil.STATUS_STOPPED]

    def print_stacks(self, pids: list[int]) -> None:
        """Ranks that cannot report, because a native call keeps the GIL, still answer a signal."""
        for process in self._processes():
            if process.pid in pids:
                with suppress(psutil.Error):
                    process.send_signal(signal.SIGUSR2)

    async def cause_of_death(self) -> str:
        if self._child is None:
            return "the launcher's output says why."
        deadline = time.monotonic() + LEAVE_SECONDS
        while self.alive and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.005)
        if (rank := self.first_to_die()) is not None:
            return f"rank {rank} (pid {self._ranks[rank].pid}) crashed or was killed."
        name, code = "mpiexec" if self._listener else "rank 0", self._child.returncode
        if code is None:
            return "the connection to rank 0 was lost."
        if code >= 0:
            return f"{name} exited with status {code}. Its output above says why."
        hint = " Memory may have run out." if -code == signal.SIGKILL else ""
        return f"{name} was ended by signal {-code} ({signal.strsignal(-code)}).{hint}"

    def ending(self, *, gently: bool) -> Pauses:
        """Lasts until every process has gone."""
        processes, self.ended = self._processes(), True
        self._hang_up()
        if self._child is None:
            # Rank 0 may be hung, and the launcher ends only when a rank does.
            if self._parent and not gently:
                atexit.register(kill, self._parent)
            return
        launcher = self._child.pid if self._listener else None
        if gently:
            yield from until_dead([p for p in processes if p.pid != launcher], LEAVE_SECONDS)
        processes += self._processes()
        ranks = [each for each in processes if each.pid != launcher]
        kill(ranks)
        yield from until_dead(ranks, DIE_SECONDS)
        for pause in until_dead(processes, LEAVE_SECONDS):
            if not self._launcher_tidies:  # the forker sleeps a second after each rank it reaps
                self._child.send_signal(signal.SIGCONT)
            yield pause
        kill(processes)
        yield from until_dead(processes, DIE_SECONDS)
        self._child.poll()
        self._undo.close()

    async def wait_for_death(self, seconds: float) -> int | None:
        """The first of several ranks to die, if one does in this time."""
        deadline = time.monotonic() + seconds
        while self._exit_order and self.alive and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.005)
        return self.first_to_die()

    def first_to_die(self) -> int | None:
        """One rank's death brings down the rest, and epoll lists them in order of death."""
        gone = self._exit_order.poll(0) if self._exit_order and not self.ended else []
        return self._exits[gone[0][0]] if gone else None

    def _accept(self) -> socket.socket | None:
        assert self._listener is not None
        with suppress(BlockingIOError):
            caller, _ = self._listener.accept()
            if same_user(caller):
                return caller
            caller.close()
        return None

    def _hang_up(self) -> None:
        """Rank 0 takes a closed socket as the order to go."""
        if self._connection is not None:
            with suppress(OSError):
                self._connection.shutdown(socket.SHUT_RDWR)  # copies of it may still be open
        for each in (self._connection, self._listener):
            if each is not None:
                each.close()

    def _spawn(
        self,
        command: list[str],
        environment: dict[str, str],
        *descriptors: int,
        stdout: int | None = None,
    ) -> None:
        # In a session of their own, ranks do not hear the Ctrl-C that is meant for the frontend.
        held, lifeline = os.pipe()
        self._undo.callback(os.close, lifeline)
        keep_from_forks(lifeline)
        try:
            self._child = subprocess.Popen(
                command,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                pass_fds=(held, *descriptors),
                start_new_session=True,
            )
            if not self._launcher_tidies:  # one that does goes when rank 0 finds its socket closed
                kill_on_close(held, self._child.pid)
        finally:
            os.close(held)

    def _processes(self) -> list[psutil.Process]:
        found = set(self._ranks.values())
        with suppress(psutil.Error):
            if self._child is not None and self._child.poll() is None:
                child = psutil.Process(self._child.pid)
                found |= {child, *child.children(recursive=True)}
        return list(found)
