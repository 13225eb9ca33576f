"""Sleeps under a millisecond. uvloop turns those into a spin, which starves other threads."""

import asyncio
import ctypes
import os
import time

_Timespecs = ctypes.c_long * 4  # an interval and a first expiry, in seconds and nanoseconds


class Timer:
    """A Linux timerfd on the running loop."""

    def __init__(self) -> None:
        self._libc = ctypes.PyDLL(None, use_errno=True)  # these calls are too short to drop the GIL
        self._descriptor = self._libc.timerfd_create(time.CLOCK_MONOTONIC, os.O_CLOEXEC)
        if self._descriptor < 0:
            raise OSError(ctypes.get_errno(), "timerfd_create failed")
        self._expiry = _Timespecs()
        self._rung = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._descriptor, self.ring)

    async def sleep(self, seconds: float) -> None:
        """Setting the timer also clears its last expiry, so it never has to be read."""
        self._expiry[2], self._expiry[3] = divmod(max(1, int(seconds * 1e9)), 10**9)
        self._libc.timerfd_settime(self._descriptor, 0, self._expiry, None)
        self._rung.clear()
        await self._rung.wait()

    def ring(self) -> None:
        """End the present sleep now."""
        self._rung.set()

    def close(self) -> None:
        self._loop.remove_reader(self._descriptor)
        os.close(self._descriptor)
