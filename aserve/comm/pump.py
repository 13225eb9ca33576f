"""The progress pump: it keeps calling MPI while the device thread is blocked.

A large send moves only while both ranks call MPI. A rank that posts one and then waits for its GPU
leaves the receiver waiting too, and from three stages up such waits can close into a ring.
"""

import logging
import os
from collections.abc import Callable

from mpi4py import MPI

from aserve.comm.channel import Channel
from aserve.comm.pace import PERIOD_VARIABLE, RELAXED, UNPROBED, backing_off, probe_period
from aserve.comm.ticker import Ticker

log = logging.getLogger(__name__)

RESERVED_TAG = 20100  # never sent, so probing it drives MPI and can take nobody's message


class Pump:
    def __init__(self, world: MPI.Comm, channel: Channel, wanted: Callable[[], float]) -> None:
        """`wanted` gives the longest sleep that the rank's steps can afford just now."""
        self._world = world
        self._channel = channel
        self._wanted = wanted
        self._ticker = Ticker(self._pause, self._has_work)
        self.period = probe_period(os.environ.get(PERIOD_VARIABLE))  # None once disarmed
        needed = MPI.THREAD_FUNNELED if MPI.Is_thread_main() else MPI.THREAD_SERIALIZED
        if (level := MPI.Query_thread()) < needed:
            self._disarm(f"MPI's thread level is {level}, and calls from this loop need {needed}")

    async def wait_for_work(self) -> None:
        """Probe MPI at the rank's pace, until a message is arriving or a transfer is under way."""
        await self._ticker.wait_for_work()

    def transfer(self) -> None:
        """Advance sends and receives, and deliver the messages that are complete."""
        self._channel.poll()

    def wake(self) -> None:
        self._ticker.tick()

    def probe(self) -> bool:
        """Whether the probe ran. It never raises."""
        try:
            if self.period is not None and MPI.Is_finalized():
                self._disarm("MPI has been finalized")
            if self.period is not None:
                self._world.Iprobe(MPI.ANY_SOURCE, RESERVED_TAG)
        except Exception as error:
            self._disarm(f"a probe failed: {error}")
        return self.period is not None

    def close(self) -> None:
        """Call before MPI is finalized."""
        self.period = None
        self._ticker.close()

    def _has_work(self) -> bool:
        # A first probe may only fetch the message that a second one finds.
        if not self.probe():
            self._channel.arriving()
        return self._channel.transferring or self._channel.arriving()

    def _pause(self) -> float:
        pause = min(self._wanted(), self.period or UNPROBED)
        if self._channel.transferring:
            return min(pause, backing_off(self._channel.posted_at), RELAXED)
        return pause

    def _disarm(self, reason: str) -> None:
        log.error("The idle probe is disarmed: %s.", reason)
        self.period = None
