"""Run as a process, since it starts MPI: `disarming FAULT` prints what became of the pump."""

import asyncio
import json
import sys

import mpi4py
import uvloop

FAULT = sys.argv[1]
mpi4py.rc(thread_level="single" if FAULT == "thread level" else "funneled")

from mpi4py import MPI  # noqa: E402

from aserve.comm.channel import Channel  # noqa: E402
from aserve.comm.pump import RESERVED_TAG, Pump  # noqa: E402
from aserve.loop.coroutines import pump_mpi  # noqa: E402


class Watched:
    probes = 0

    def Iprobe(self, source, tag):
        assert tag == RESERVED_TAG
        self.probes += 1
        if FAULT == "failed probe":
            raise MPI.Exception(MPI.ERR_OTHER)
        return MPI.COMM_WORLD.Iprobe(source, tag)


async def main():
    delivered, watched = asyncio.Queue(), Watched()
    channel = Channel(MPI.COMM_WORLD, str, lambda _, message: delivered.put_nowait(message))
    pump = Pump(watched, channel, lambda: float("inf"))
    if FAULT == "finalized":
        MPI.Finalize()
        pump.probe()
        return {"probes": watched.probes, "armed": pump.period is not None}
    pumping = asyncio.create_task(pump_mpi(pump))
    for _ in range(10):
        await asyncio.sleep(0.01)
        MPI.COMM_WORLD.Isend(
            b"\xa2hi", 0, 1
        ).Free()  # behind the pump's back, as another rank would
        assert await asyncio.wait_for(delivered.get(), 10) == "hi"
    armed = pump.period is not None
    pumping.cancel()
    await asyncio.wait([pumping])
    probes = watched.probes
    await asyncio.sleep(0.02)
    pump.probe()
    assert watched.probes == probes, "a retired pump called MPI"
    return {"probes": probes, "armed": armed}


print(json.dumps(uvloop.run(main())))
