"""Activations from one stage to the next, over NCCL or gloo."""

from collections import deque

import torch
import torch.distributed as dist

from aserve.core.placement import Placement
from aserve.pp.timeline import Timeline


class Activations:
    """A send never waits for its receiver, so a stage can run ahead of the next."""

    def __init__(self, group: dist.ProcessGroup, placement: Placement, timeline: Timeline) -> None:
        self._group = group  # its own methods skip much Python that `dist.isend` runs
        self._placement = placement
        self._timeline = timeline
        self._source = placement.rank - placement.mesh.tp
        self._target = placement.rank + placement.mesh.tp
        self._sending: deque[dist.Work] = deque()

    def greet(self, device: torch.device) -> None:
        """NCCL connects a pair, and takes memory for it, at their first transfer."""
        greeting = torch.zeros(1, device=device)
        if not self._placement.embeds:
            self.receive(greeting)
        if not self._placement.samples:
            self.send(greeting)
        self._drain()
        greeting.item()

    def receive(self, hidden: torch.Tensor) -> None:
        with self._timeline.doing(f"receive from rank {self._source}", "peer"):
            self._group.recv([hidden], self._source, 0).wait()

    def send(self, hidden: torch.Tensor) -> None:
        with self._timeline.doing(f"send to rank {self._target}", "peer"):
            self._sending.append(self._group.send([hidden.clone()], self._target, 0))
            # No more steps than this are ever in flight, so an older send has arrived.
            if len(self._sending) > self._placement.mesh.pp + 1:
                self._sending.popleft().wait()

    def close(self) -> None:
        self._drain()
        del self._group  # its sockets and threads last as long as any reference to it

    def _drain(self) -> None:
        while self._sending:
            self._sending.popleft().wait()
