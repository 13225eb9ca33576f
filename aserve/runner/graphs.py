"""CUDA graphs: one for each padded size of a forward pass, and of a tail."""

from collections.abc import Callable, Hashable

import torch


class Graphs:
    """They never run side by side, so they share one pool, and hand results on in fixed buffers."""

    runs_instead = False  # whether `capture` only runs the work, as it does in a rehearsal

    def __init__(self) -> None:
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}
        self._pool = torch.cuda.graph_pool_handle()
        # Freeing pinned memory, on any thread, records an event on the stream that serves. A
        # capture on that stream would swallow the event, and the next pinned allocation would fail.
        self._stream = torch.cuda.Stream()

    def __len__(self) -> int:
        return len(self._graphs)

    def capture(self, key: Hashable, work: Callable[[], object]) -> None:
        if self.runs_instead:
            work()
            return
        graph, serving = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        self._stream.wait_stream(serving)
        with torch.cuda.stream(self._stream):
            # Other threads, such as NCCL's watchdog, may call CUDA meanwhile.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
        serving.wait_stream(self._stream)
        self._graphs[key] = graph

    def clear(self) -> None:
        """A pool ends with its last graph, so later ones need another."""
        self._graphs.clear()
        self._pool = torch.cuda.graph_pool_handle()

    def replay(self, key: Hashable) -> None:
        self._graphs[key].replay()
