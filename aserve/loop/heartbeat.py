"""A rank's reports to the frontend, from which the frontend tells slow work from a stall."""

import asyncio
import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import psutil

from aserve.core.messages import Report, report_period
from aserve.core.options import Options
from aserve.loop.threads import JobThread
from aserve.pp.timeline import Activity, Timeline

_WORKING = 0.05  # of a core: a thread that only sleeps and checks uses less
_LONGEST_STEP = 600.0  # past this, a step that still burns CPU time is taken to be spinning


class Heartbeat:
    def __init__(
        self,
        rank: int,
        options: Options,
        device: JobThread,
        timeline: Timeline,
        send: Callable[[Report], None],
    ) -> None:
        self._rank = rank
        self._options = options
        self._device = device
        self._timeline = timeline
        self._send = send
        self._awaited: Callable[[], str] = lambda: "start-up: import torch or wait for other ranks"
        self._serving = False
        self._advances = 0
        self._cpu_seconds = device.cpu_seconds()
        self._beat_at = self._advanced_at = time.monotonic()

    def watch(self, awaited: Callable[[], str]) -> None:
        """From now on the model serves. `awaited` says what the loop waits for, if anything."""
        self._awaited, self._serving = awaited, True

    async def run(self) -> NoReturn:
        while True:
            self.beat()
            await asyncio.sleep(report_period(self._options))

    def beat(self) -> None:
        now, timeline = time.monotonic(), self._timeline
        current, advances = timeline.current, timeline.advances
        advanced = self._computing(current, now) or advances != self._advances
        self._advances, self._beat_at = advances, now
        if current is None:
            activity, since = self._awaited(), self._advanced_at
        else:
            step = "" if current.step is None else f" in step {current.step}"
            activity, since = current.name + step, current.since
        if advanced or not activity:
            self._advanced_at = now
        stuck = now - self._advanced_at > self._options.stall_timeout / 2
        report = Report(
            rank=self._rank,
            pid=os.getpid(),
            activity=activity,
            activity_seconds=now - since,
            advanced=advanced,
            busy_seconds=timeline.busy_seconds,
            stacks=self._device.stack() if stuck else "",
            spans=timeline.take_spans(),
        )
        self._send(report)

    def _computing(self, current: Activity | None, now: float) -> bool:
        """A long prefill or compile uses CPU time. So does a wait for a hung GPU, which spins."""
        before, self._cpu_seconds = self._cpu_seconds, self._device.cpu_seconds()
        working = self._cpu_seconds - before > _WORKING * (now - self._beat_at)
        if current is None:
            return working and not self._serving
        age = now - current.since
        if current.kind == "setup" or (current.kind == "cpu" and age < _LONGEST_STEP):
            return working or (age > self._options.stall_timeout / 4 and _compiler_runs())
        return False


def _compiler_runs() -> bool:
    session = os.getsid(0)  # under a launcher the frontend is a child too, in a session of its own
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error, ProcessLookupError):
            if child.status() == psutil.STATUS_RUNNING and os.getsid(child.pid) == session:
                return True
    return False
