"""Activations from one stage to the next, over NCCL or gloo."""

from collections import deque

import torch
import torch.distributed as dist

from aserve.core.placement import Placement
from aserve.pp.timeline import Timeline


class Activations:
    """A send never waits for its receiver, so a stage can run ahead of the next."""

    def __init__(self, placement: Placement, timeline: Timeline) -> None:
        self._placement = placement
        self._timeline = timeline
        self._source = placement.rank - placement.width
        self._target = placement.rank + placement.width
        self._sending: deque[dist.Work] = deque()

    def greet(self, device: torch.device) -> None:
        """NCCL connects a pair, and takes memory for it, at their first transfer."""
        greeting = torch.zeros(1, device=device)
        if not self._placement.embeds:
            self.receive(greeting)
        if not self._placement.samples:
            self.send(greeting)
        self.drain()
        greeting.item()

    def receive(self, hidden: torch.Tensor) -> None:
        with self._timeline.doing(f"receive from rank {self._source}", "peer"):
            dist.recv(hidden, self._source)

    def send(self, hidden: torch.Tensor) -> None:
        with self._timeline.doing(f"send to rank {self._target}", "peer"):
            work = dist.isend(hidden.clone(), self._target)
            assert work is not None
            self._sending.append(work)
            # No more steps than this are ever in flight, so an older send has arrived.
            if len(self._sending) > self._placement.stages + 1:
                self._sending.popleft().wait()

    def drain(self) -> None:
        while self._sending:
            self._sending.popleft().wait()
