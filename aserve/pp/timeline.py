"""What a rank's device thread and GPU waiter are doing, for stall reports, busy time and traces."""

import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, NamedTuple

from aserve.core.messages import Span

# A step is computed on the `cpu`, or queued and awaited on a `gpu`; a transfer waits for a `peer`.
Kind = Literal["setup", "cpu", "gpu", "peer"]


class Activity(NamedTuple):
    name: str
    kind: Kind
    step: int | None
    since: float


class Timeline:
    """The two threads write, and the loop reads."""

    def __init__(self, traced: bool) -> None:
        self.advances = 0
        self._busy_seconds = 0.0  # until the last change
        self._activities: list[Activity | None] = [None, None]  # the device thread's, the waiter's
        self._changed_at = 0.0
        self._lock = threading.Lock()
        self._traced = traced
        self._spans: deque[Span] = deque()
        self._epoch = time.time() - time.monotonic()

    @property
    def current(self) -> Activity | None:
        return self._activities[0] or self._activities[1]

    @property
    def busy_seconds(self) -> float:
        """In which either thread had a step and was not waiting for a peer, up to this moment."""
        with self._lock:
            return self._busy_seconds + self._busy_since_change(time.monotonic())

    @contextmanager
    def doing(
        self, name: str, kind: Kind, step: int | None = None, *, waiter: bool = False
    ) -> Iterator[None]:
        outer, since = self._activities[waiter], time.monotonic()
        if outer and step is None:
            step = outer.step
        self._change(waiter, Activity(name, kind, step, since))
        try:
            yield
        finally:
            self._change(waiter, outer)
            self.advances += 1
            if self._traced:
                seconds = time.monotonic() - since
                self._spans.append(Span(name, step, self._epoch + since, seconds, waiter))

    def take_spans(self) -> list[Span]:
        return [self._spans.popleft() for _ in range(len(self._spans))]

    def _change(self, thread: int, activity: Activity | None) -> None:
        with self._lock:
            self._busy_seconds += self._busy_since_change(now := time.monotonic())
            self._activities[thread], self._changed_at = activity, now

    def _busy_since_change(self, now: float) -> float:
        device, waiter = self._activities
        busy = waiter or (device and device.kind in ("cpu", "gpu"))
        return now - self._changed_at if busy else 0.0
