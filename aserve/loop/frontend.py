"""A rank's way to the other ranks, and rank 0's to its frontend."""

import faulthandler
import os
import signal
import socket
import subprocess
from typing import TYPE_CHECKING

from aserve.comm.world import join_world
from aserve.core.launchers import RANKS_VARIABLE, SECRET_VARIABLE, die_with_parent, without_launcher
from aserve.core.wire import same_user

if TYPE_CHECKING:
    from mpi4py import MPI

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_JOIN_SECONDS = 100


def join_ranks(
    way: str, arguments: tuple[str, ...]
) -> "tuple[MPI.Comm | None, socket.socket | None, subprocess.Popen[bytes] | None]":
    """The world, and on rank 0 the connection to the frontend, and its process if it starts one."""
    # A service manager signals every process, and the frontend needs its ranks while it drains.
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
    if way == "inherit":
        connection = socket.socket(fileno=int(arguments[0]))
        connection.set_inheritable(False)
        return None, connection, None
    if way == "call":
        die_with_parent()
    faulthandler.dump_traceback_later(_JOIN_SECONDS, exit=True)  # MPI_Init has no deadline
    try:
        world = join_world(size := int(arguments[0]))
    finally:
        faulthandler.cancel_dump_traceback_later()
    if world.Get_rank():
        return world, None, None
    if way == "start":
        return world, *start_frontend(list(arguments[1:]), size)
    reach = dial_frontend if way == "dial" else call_frontend
    return world, reach(*arguments[1:]), None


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


def call_frontend(address: str, port: str) -> socket.socket:
    """The frontend may be on another host."""
    connection = socket.create_connection((address, int(port)))
    connection.sendall(os.environ[SECRET_VARIABLE].encode())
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
