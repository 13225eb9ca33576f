"""A helper process that loads something slow once, and then forks for each connection to it.

A fork shares what was loaded, and takes nothing down with it if a user's input makes it crash.
"""

import os
import signal
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable

from aserve.core.errors import EngineError
from aserve.core.launchers import python_path

PATIENCE_SECONDS = 120  # of a connection. A busy machine hands out CPU time slowly


class ForkServer:
    """For any thread. The process starts at the first connection, and is replaced if it dies."""

    def __init__(self, job: str, module: str, *arguments: str) -> None:
        self._job, self._command = job, [sys.executable, "-P", "-m", module, *arguments]
        self._lock = threading.Lock()
        self._process: _Process | None = None
        self._closed = False

    def connect(self) -> socket.socket:
        """To a new fork."""
        for _ in range(2):
            ours, theirs = socket.socketpair()
            ours.settimeout(PATIENCE_SECONDS)
            with self._lock:
                if self._closed:
                    raise EngineError("The model has been closed.")
                if self._process is None or not self._process.stop.alive:
                    self._process = _Process(self._command)
                process = self._process
            try:
                with theirs:
                    socket.send_fds(process.control, [b"+"], [theirs.fileno()])
                if ours.recv(1):
                    return ours
            except OSError:
                pass
            ours.close()
            process.stop()
        raise EngineError(f"The process that {self._job} does not start. See the log.")

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._process:
                self._process.stop()


def serve_forks(load: Callable[[], Callable[[socket.socket], None]]) -> None:
    """The helper's main function. `load` returns what each fork is to do with its connection."""
    frontend, control = os.getppid(), socket.socket(fileno=0)
    answer = load()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that the kernel reaps the forks
    control.settimeout(1)
    while os.getppid() == frontend:  # a fork of the frontend may keep the socket open
        try:
            _, descriptors, _, _ = socket.recv_fds(control, 1, 1)
        except TimeoutError:
            continue
        if not descriptors:
            return
        with socket.socket(fileno=descriptors[0]) as connection:
            if os.fork() == 0:
                try:
                    control.close()
                    connection.setblocking(True)
                    connection.sendall(b"+")  # from here on, silence is the input's fault
                    os.nice(5)  # serving comes first
                    answer(connection)
                finally:
                    os._exit(0)


class _Process:
    def __init__(self, command: list[str]) -> None:
        self.control, theirs = socket.socketpair()
        # Threads do not survive a fork, and a session of its own keeps Ctrl-C from it.
        settings = {"TOKENIZERS_PARALLELISM": "false", "OMP_NUM_THREADS": "1"}
        with theirs:
            process = subprocess.Popen(
                command,
                stdin=theirs.fileno(),
                env=os.environ | settings | {"PYTHONPATH": python_path()},
                start_new_session=True,
            )
        self.stop = weakref.finalize(self, _stop, process, self.control, os.getpid())


def _stop(process: "subprocess.Popen[bytes]", control: socket.socket, owner: int) -> None:
    control.close()
    if os.getpid() == owner:
        process.kill()
        process.wait()
