"""CUDA graphs: one for each padded size of a step."""

from bisect import bisect_left
from collections.abc import Callable, Hashable

import torch


class Buckets:
    """The sizes to which counts are padded. Without graphs, a count is its own size."""

    def __init__(self, smallest: int, largest: int, grain: int, *, padded: bool) -> None:
        self._padded = padded
        self.sizes = []
        size = smallest
        while size < largest:
            self.sizes.append(size)
            # Doubling up to the grain, and from then on an eighth more at most.
            size += max(min(size, grain), 1 << size.bit_length() >> 4)
        self.sizes.append(largest)

    def fit(self, count: int) -> int:
        return self.sizes[bisect_left(self.sizes, count)] if self._padded and count else count


class Graphs:
    """They never run side by side, so they share one pool, and hand results on in fixed buffers."""

    def __init__(self) -> None:
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}
        self._pool = torch.cuda.graph_pool_handle()

    def __len__(self) -> int:
        return len(self._graphs)

    def capture(self, key: Hashable, work: Callable[[], object]) -> None:
        """The current stream must not be the default one."""
        graph = torch.cuda.CUDAGraph()
        # Other threads, such as NCCL's watchdog, may call CUDA meanwhile.
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        try:
            work()
        finally:
            graph.capture_end()
        self._graphs[key] = graph

    def replay(self, key: Hashable) -> None:
        self._graphs[key].replay()
