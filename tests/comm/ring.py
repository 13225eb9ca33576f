"""Run under mpiexec. Each rank sends a large message on, and its device waits for the one before.

That is a ring of waits, which only MPI progress during the device's wait can open. `pump` runs it
as aserve does; `control` makes the same calls, with the device's wait on the thread that calls MPI.
"""

import asyncio
import json
import sys
import threading
import time

import uvloop
from mpi4py import MPI

from aserve.comm.channel import Channel
from aserve.comm.pump import Pump
from aserve.loop.coroutines import pump_mpi
from aserve.loop.threads import JobThread

world = MPI.COMM_WORLD
rank, size = world.Get_rank(), world.Get_size()
arrived = threading.Event()
channel = Channel(world, bytes, lambda source, message: arrived.set())
PAYLOAD = bytes(2**20)


async def with_pump():
    pump = Pump(world, channel, lambda: float("inf"))
    pumping = asyncio.create_task(pump_mpi(pump))
    channel.send([(rank + 1) % size], PAYLOAD)
    in_time = await JobThread("device").call(arrived.wait, 30)
    pumping.cancel()
    return in_time


def without_pump():
    """Odd ranks even keep receiving: it is the blocked sender that holds their message back."""
    channel.send([(rank + 1) % size], PAYLOAD)
    deadline = time.monotonic() + 1
    while time.monotonic() < deadline:
        if rank % 2:
            channel.poll()
        time.sleep(0.0005)
    in_time = arrived.is_set()
    time.sleep(0.5)  # so that no rank's clean-up helps a slower one
    return in_time


world.Barrier()
in_time = uvloop.run(with_pump()) if sys.argv[1] == "pump" else without_pump()
while channel.transferring or not arrived.is_set():
    channel.poll()
    time.sleep(0.0001)
outcomes = world.gather(in_time)
if rank == 0:
    print(json.dumps(outcomes))
