"""One of the doctor's ranks. Its arguments are those of `aserve.loop`."""

import os
import socket
import sys
import threading
import traceback
from contextlib import suppress

from msgspec import Struct, json

from aserve.comm.world import leave_world
from aserve.core.errors import StartupError
from aserve.core.findings import Examination, Finished, redact
from aserve.doctor.examiner import Examiner
from aserve.loop.frontend import join_ranks


def main(way: str, *arguments: str) -> None:
    world, connection, frontend = join_ranks(way, arguments)
    order, finished = None, threading.Event()
    if connection is not None:
        order = json.decode(connection.makefile("rb").readline(), type=Examination)
        threading.Thread(target=_end_with, args=[connection, finished], daemon=True).start()
    if world is not None:
        order = world.bcast(order)
    assert order is not None

    def tell(message: Struct) -> None:
        if connection is not None:
            connection.sendall(json.encode(message) + b"\n")

    from aserve.doctor.checks import run_checks  # late: importing torch may outlast a launch's wait

    gpus = run_checks(Examiner(world, tell), order)
    finished.set()
    tell(Finished(gpus))
    if world is not None:
        if frontend is not None and (status := frontend.wait()):
            world.Abort(abs(status))  # MPICH's launcher can lose a finalized rank's status
        leave_world()


def _end_with(connection: socket.socket, finished: threading.Event) -> None:
    """A rank that hangs in a check must not outlive the doctor."""
    with suppress(OSError):
        connection.recv(1)
    if not finished.is_set():
        os._exit(1)


if __name__ == "__main__":
    status = 1
    try:
        main(*sys.argv[1:])
        status = 0
    except StartupError as error:
        print(f"FAIL  MPI: {redact(str(error))}", file=sys.stderr)
    except BaseException:
        print(redact(traceback.format_exc()), file=sys.stderr)
    finally:
        sys.stderr.flush()
        os._exit(status)  # unwinding torch can hang after a failed collective
