"""Sleeps under a millisecond. uvloop turns those into a spin, which starves other threads."""

import asyncio
import ctypes
import os
import time
from collections.abc import Callable

_Timespecs = ctypes.c_long * 4  # an interval and a first expiry, in seconds and nanoseconds


class Ticker:
    """A periodic Linux timerfd on the running loop, which wakes a coroutine only if there is work.

    Resuming a task at every tick would double what an idle rank costs.
    """

    def __init__(self, period: Callable[[], float], has_work: Callable[[], bool]) -> None:
        self._period, self._has_work = period, has_work
        self._libc = ctypes.PyDLL(None, use_errno=True)  # these calls are too short to drop the GIL
        flags = os.O_CLOEXEC | os.O_NONBLOCK
        self._descriptor = self._libc.timerfd_create(time.CLOCK_MONOTONIC, flags)
        if self._descriptor < 0:
            raise OSError(ctypes.get_errno(), "timerfd_create failed")
        self._times, self._seconds = _Timespecs(), 0.0
        self._loop = asyncio.get_running_loop()
        self._waiting: asyncio.Future[None] | None = None
        self._loop.add_reader(self._descriptor, self._expire)

    async def wait_for_work(self) -> None:
        self._waiting = self._loop.create_future()
        self._follow_period()
        await self._waiting

    def tick(self) -> None:
        """Look for work now, and take up any change of the period."""
        if self._waiting is None or self._waiting.done():
            return
        try:
            if self._has_work():
                self._waiting.set_result(None)
            else:
                self._follow_period()
        except Exception as error:  # it belongs to the coroutine
            self._waiting.set_exception(error)

    def close(self) -> None:
        self._loop.remove_reader(self._descriptor)
        os.close(self._descriptor)

    def _expire(self) -> None:
        try:
            os.read(self._descriptor, 8)
        except BlockingIOError:  # a new period has just cleared the expiry
            return
        self.tick()

    def _follow_period(self) -> None:
        if (seconds := self._period()) != self._seconds:
            self._seconds = seconds
            self._times[:] = [*divmod(int(seconds * 1e9), 10**9)] * 2
            self._libc.timerfd_settime(self._descriptor, 0, self._times, None)
