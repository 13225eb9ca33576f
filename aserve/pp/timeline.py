"""What a rank's device thread is doing, for stall reports, busy time and the trace."""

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
    """The device thread writes, the loop reads."""

    def __init__(self, traced: bool) -> None:
        self.current: Activity | None = None
        self.advances = 0
        self.busy_seconds = 0.0
        self._waited = 0.0  # for peers, within the current step
        self._traced = traced
        self._spans: deque[Span] = deque()
        self._epoch = time.time() - time.monotonic()

    @contextmanager
    def doing(self, name: str, kind: Kind, step: int | None = None) -> Iterator[None]:
        outer, since = self.current, time.monotonic()
        if outer and step is None:
            step = outer.step
        self.current = Activity(name, kind, step, since)
        try:
            yield
        finally:
            self.current = outer
            self.advances += 1
            seconds = time.monotonic() - since
            if step is not None and outer is None:
                self.busy_seconds += seconds - self._waited
                self._waited = 0.0
            elif step is not None:
                self._waited += seconds
            if self._traced:
                self._spans.append(Span(name, step, self._epoch + since, seconds))

    def take_spans(self) -> list[Span]:
        return [self._spans.popleft() for _ in range(len(self._spans))]
