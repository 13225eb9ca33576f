"""Wake the readers of replies no more often than the loop can serve them."""

import asyncio
import time
from collections.abc import Callable

_SECONDS_A_READER = 60e-6  # a little more than it takes to wake one and write to its socket
_TIMER_RESOLUTION = 1e-3


class Waker:
    """Under a light load, every token is passed on at once.

    With hundreds of fast streams, each is woken every few steps and sends several tokens together,
    which keeps the loop free for new requests.
    """

    def __init__(self) -> None:
        self.due: set[Callable[[], object]] = set()
        self.urgent: list[Callable[[], object]] = []  # these are never put off
        self._last_round = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def release(self) -> None:
        while self.urgent:
            self.urgent.pop()()
        if self.due and self._timer is None:
            wait = self._last_round + len(self.due) * _SECONDS_A_READER - time.monotonic()
            if wait < _TIMER_RESOLUTION:
                self._wake_due()
            else:
                self._timer = asyncio.get_running_loop().call_later(wait, self._wake_due)

    def _wake_due(self) -> None:
        self._timer, self._last_round = None, time.monotonic()
        due, self.due = self.due, set()
        for wake in due:
            wake()
