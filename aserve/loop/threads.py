"""The threads on which a rank's loop runs whatever blocks: torch, and waits for the GPU."""

import asyncio
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")


class JobThread:
    """Runs jobs in order. A queued job always runs, for other ranks may be counting on it."""

    def __init__(self, name: str) -> None:
        self._loop = asyncio.get_running_loop()
        self._jobs: SimpleQueue[Callable[[], None]] = SimpleQueue()
        # A daemon, unlike an executor's thread: a hung kernel must not keep the process alive.
        self._thread = threading.Thread(target=self._work, name=name, daemon=True)
        self._thread.start()

    def call(self, function: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
        future: asyncio.Future[T] = self._loop.create_future()

        def settle(setter: Callable[[Any], None], outcome: object) -> None:
            if not future.cancelled():
                setter(outcome)

        def job() -> None:
            setter: Callable[[Any], None]
            outcome: object
            try:
                setter, outcome = future.set_result, function(*arguments)
            except BaseException as error:
                traceback.clear_frames(error.__traceback__)  # they would pin device memory
                setter, outcome = future.set_exception, error
            with suppress(RuntimeError):  # the loop has closed, and the process is ending
                self._loop.call_soon_threadsafe(settle, setter, outcome)

        self._jobs.put(job)
        return future

    def hand_over(self, function: Callable[..., T], *arguments: Any) -> Callable[[], T]:
        """Like `call`, for a result that another thread blocks on. The loop is not woken."""
        future: Future[T] = Future()

        def job() -> None:
            try:
                future.set_result(function(*arguments))
            except BaseException as error:
                future.set_exception(error)

        self._jobs.put(job)
        return future.result

    def cpu_seconds(self) -> float:
        assert self._thread.ident is not None
        return time.clock_gettime(time.pthread_getcpuclockid(self._thread.ident))

    def stack(self) -> str:
        assert self._thread.ident is not None
        return "".join(traceback.format_stack(sys._current_frames()[self._thread.ident]))

    def _work(self) -> None:
        while True:
            self._jobs.get()()
