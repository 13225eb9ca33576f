"""Futures that the engine's thread resolves, and that a caller's own event loop awaits."""

import asyncio
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")

_WAKE_SECONDS = 0.2


def pending() -> Future[Any]:
    """A future that stays pending when a task that awaits it is cancelled."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future


async def await_future(future: Future[T]) -> T:
    """Its result. The loop keeps waking, since only then does a notebook notice an interrupt."""
    wrapped = asyncio.wrap_future(future)
    try:
        while not wrapped.done():
            await asyncio.wait([wrapped], timeout=_WAKE_SECONDS)
        return wrapped.result()
    finally:
        wrapped.cancel()  # or a later failure would be logged as never retrieved
