"""Ending processes, and knowing that they have ended."""

import fcntl
import os
import signal
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress

import psutil

Pauses = Iterator[float]  # for a thread or a loop to sleep through


def kill_on_close(pipe: int, group: int) -> None:
    """Have the kernel end a process group, even a hung one, when the pipe's other end closes."""
    if sys.platform == "linux":
        fcntl.fcntl(pipe, fcntl.F_SETOWN, -group)
        fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)


def status(process: psutil.Process) -> str:
    with suppress(psutil.Error):
        # A killed process shows as a zombie while its other threads still hold its memory.
        if process.is_running() and (
            process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
        ):
            return process.status()
    return psutil.STATUS_DEAD


def kill(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


def until_dead(processes: list[psutil.Process], seconds: float) -> Pauses:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline and {*map(status, processes)} - {psutil.STATUS_DEAD}:
        yield 0.005
