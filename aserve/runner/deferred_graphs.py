"""Graphs that wait for their first use: after a failure, while streams wait, and for pooling."""

from collections.abc import Callable, Hashable

from aserve.runner.graphs import Graphs


class DeferredGraphs(Graphs):
    """The first graph, which is the largest, sizes the pool. The rest are captured at first use."""

    def __init__(self) -> None:
        super().__init__()
        self._deferred: dict[Hashable, Callable[[], object]] = {}

    def __len__(self) -> int:
        return super().__len__() + len(self._deferred)

    def capture(self, key: Hashable, work: Callable[[], object]) -> None:
        if self._graphs:
            self._deferred[key] = work
        else:
            super().capture(key, work)

    def clear(self) -> None:
        self._deferred.clear()
        super().clear()

    def replay(self, key: Hashable) -> None:
        if work := self._deferred.pop(key, None):
            super().capture(key, work)
        super().replay(key)
