"""Wake the readers of replies no more often than the loop can serve them."""

import asyncio
import itertools
import time
from collections.abc import Callable

_READERS_A_TURN = 64
_LONGEST_REST = 4e-3
_TIMER_RESOLUTION = 1e-3


class Waker:
    """Under a light load, every token is passed on at once.

    With hundreds of fast streams, they take turns and each sends several tokens together. They get
    about half of the loop's time, and new requests never wait long for the rest.
    """

    def __init__(self) -> None:
        self.due: dict[Callable[[], object], None] = {}  # the longest waiting first
        self.urgent: list[Callable[[], object]] = []  # these are never put off
        self._busy = False

    def release(self) -> None:
        while self.urgent:
            self.urgent.pop()()
        if not self._busy:
            self._wake_some()

    def _wake_some(self) -> None:
        self._busy = bool(self.due)
        if self._busy:
            for wake in [*itertools.islice(self.due, _READERS_A_TURN)]:
                del self.due[wake]
                wake()
            # Readers run in the loop's next turn, and uvloop writes to their sockets at its end.
            soon = asyncio.get_running_loop().call_soon
            soon(soon, self._rest, time.monotonic())

    def _rest(self, began: float) -> None:
        if (spent := time.monotonic() - began) < _TIMER_RESOLUTION:
            self._wake_some()
        else:
            asyncio.get_running_loop().call_later(min(spent, _LONGEST_REST), self._wake_some)
