"""How much polling slows a device thread that makes many small torch calls.

mpiexec -n 2 python -m benchmarks.runtime.polling
"""

import asyncio
import statistics
import sys
import time

import torch
import uvloop
from mpi4py import MPI

from aserve.comm.channel import MESSAGE_TAG, Channel
from aserve.comm.pace import EAGER, RELAXED
from aserve.comm.pump import Pump
from aserve.loop.coroutines import pump_mpi
from aserve.loop.main import SWITCH_SECONDS
from aserve.loop.threads import JobThread

ROUNDS = 15
world = MPI.COMM_WORLD


def small_calls():
    x, started = torch.ones(16, 64), time.perf_counter()
    for _ in range(30_000):
        torch.relu(x * 2 + 1)
    return time.perf_counter() - started


async def main():
    device, channel = JobThread("device"), Channel(world, bytes, print)

    async def spin():
        while True:
            channel.poll()
            await asyncio.sleep(0)

    async def slowed_by(poller):
        alone = await device.call(small_calls)
        polling = asyncio.create_task(poller())
        try:
            return await device.call(small_calls) / alone
        finally:
            polling.cancel()
            await asyncio.wait([polling])
            if channel.transferring:
                world.send("take it", 1, tag=2)
            while channel.transferring:
                channel.poll()

    def pump(wanted, send=False):
        if send:  # to a rank that is slow to take it
            channel.send([1], bytes(2**22))
        return pump_mpi(Pump(world, channel, lambda: wanted))

    pollers = {
        "a step in flight": lambda: pump(RELAXED),
        "a step and a send in flight": lambda: pump(RELAXED, send=True),
        "for comparison, every 0.1 ms": lambda: pump(EAGER),
        "for comparison, sleep(0)": spin,
    }
    for name, poller in pollers.items():
        ratio = statistics.median([await slowed_by(poller) for _ in range(ROUNDS)])
        print(f"{name}: {ratio - 1:+.1%} (median of {ROUNDS})")


def slow_receiver():
    while True:
        while not world.iprobe(0, tag=2):
            time.sleep(0.05)
        if world.recv(source=0, tag=2) == "done":
            return
        world.Recv(bytearray(2**23), 0, MESSAGE_TAG)


if __name__ == "__main__" and world.Get_rank() == 0:
    sys.setswitchinterval(SWITCH_SECONDS)
    torch.set_num_threads(1)
    uvloop.run(main())
    world.send("done", 1, tag=2)
elif __name__ == "__main__":
    slow_receiver()
