"""Rank 0's ways to its frontend."""

import signal
import socket
import subprocess

from aserve.core.launchers import RANKS_VARIABLE, without_launcher
from aserve.core.wire import same_user

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def dial_frontend(name: str) -> socket.socket | None:
    """The frontend started the launcher, which passes no sockets on. None if it has gone."""
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect("\0" + name)
    except ConnectionRefusedError:
        return None
    if not same_user(connection):
        raise PermissionError(f"Another user holds the socket {name}.")
    return connection


def start_frontend(command: list[str], size: int) -> tuple[socket.socket, subprocess.Popen[bytes]]:
    """The user started the launcher, so their program runs once more, as this rank's child."""
    ours, theirs = socket.socketpair()
    with theirs:
        frontend = subprocess.Popen(
            command,
            env=without_launcher() | {RANKS_VARIABLE: f"{size},{theirs.fileno()}"},
            pass_fds=[theirs.fileno()],
            start_new_session=True,  # launchers signal whole groups, and it would hear them twice
        )
    for number in STOP_SIGNALS:
        signal.signal(number, lambda number, _: frontend.send_signal(number))
    return ours, frontend
