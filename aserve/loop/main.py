"""A rank process, from its arguments to its exit. They are one of:

inherit DESCRIPTOR      a lone rank, which never loads MPI
dial SIZE NAME          under a launcher that the frontend started
call SIZE ADDRESS PORT  the same, on any host
start SIZE COMMAND...   under the user's launcher; rank 0 starts the frontend
"""

import faulthandler
import logging
import os
import signal
import sys
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

import uvloop

from aserve.comm.world import leave_world
from aserve.core.errors import StartupError
from aserve.kernels import preload
from aserve.loop import heap
from aserve.loop.coroutines import run_rank
from aserve.loop.frontend import join_ranks
from aserve.loop.mailbox import Mailbox
from aserve.loop.steps import RankThreads
from aserve.loop.threads import JobThread

if TYPE_CHECKING:
    from aserve.pp.stage import Stage

SWITCH_SECONDS = 0.001  # the longest that either thread's Python keeps the other out
_LEAVE_SECONDS = 2


def import_stage() -> "type[Stage]":
    preload.start_before_torch()
    from aserve.pp.stage import Stage

    preload.import_kernels()
    return Stage


def main(stage_type: "Callable[[], type[Stage]]" = import_stage) -> NoReturn:
    """`stage_type` runs first on the device thread, while the loop already answers the frontend."""
    status = 1
    try:
        _live(stage_type, *sys.argv[1:])
        status = 0
    except StartupError as error:
        print(f"aserve: {error}", file=sys.stderr)
    except BaseException:
        # Finalizing would wait for ranks that may be gone. The launcher ends the others.
        traceback.print_exc()
    finally:
        sys.stderr.flush()
        os._exit(status)  # without unwinding torch, which takes a second and can hang


def _live(stage_type: "Callable[[], type[Stage]]", way: str, *arguments: str) -> None:
    heap.use_one_arena()
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR2)  # stacks on demand, even while the GIL is held
    sys.setswitchinterval(SWITCH_SECONDS)
    world, connection, frontend = join_ranks(way, arguments)
    rank = 0 if world is None else world.Get_rank()
    logging.basicConfig(format=f"%(levelname)s aserve rank {rank}: %(message)s")

    async def serve() -> bool:
        threads = RankThreads(JobThread("device"), JobThread("GPU waiter"))
        imported = threads.device.call(heap.without_collections, stage_type)
        mailbox = Mailbox(world)
        await mailbox.connect(connection)
        await run_rank(mailbox, threads, imported)
        return await mailbox.take_leave()

    parted = uvloop.run(serve())
    if world is None:
        return
    if frontend is not None and (status := frontend.wait()):
        # MPICH's launcher sometimes loses the exit status of a rank that has finalized.
        world.Abort(status if status > 0 else 128 - status)
    if not parted:  # finalizing would wait for the rank that did not answer
        os._exit(1)
    if way != "start":
        faulthandler.dump_traceback_later(_LEAVE_SECONDS, exit=True)
    leave_world()
