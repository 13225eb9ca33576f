"""How much polling slows a device thread that makes many small torch calls.

python -m benchmarks.runtime.polling
"""

import asyncio
import statistics
import sys
import time

import torch
import uvloop
from mpi4py import MPI

from aserve.comm.channel import Channel
from aserve.comm.pace import EAGER, RELAXED
from aserve.comm.pump import Pump
from aserve.loop.device import DeviceThread
from aserve.loop.main import SWITCH_SECONDS

ROUNDS = 15


def small_calls():
    x, started = torch.ones(16, 64), time.perf_counter()
    for _ in range(30_000):
        torch.relu(x * 2 + 1)
    return time.perf_counter() - started


async def main():
    device, channel = DeviceThread(), Channel(MPI.COMM_WORLD, bytes, print)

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

    pollers = {
        "a step is in flight (1 ms)": lambda: Pump(MPI.COMM_WORLD, channel, lambda: RELAXED).run(),
        "a transfer is too (0.1 ms)": lambda: Pump(MPI.COMM_WORLD, channel, lambda: EAGER).run(),
        "for comparison, sleep(0)": spin,
    }
    for name, poller in pollers.items():
        ratio = statistics.median([await slowed_by(poller) for _ in range(ROUNDS)])
        print(f"{name}: {ratio - 1:+.1%} (median of {ROUNDS})")


if __name__ == "__main__":
    sys.setswitchinterval(SWITCH_SECONDS)
    torch.set_num_threads(1)
    uvloop.run(main())
