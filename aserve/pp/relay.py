"""What ranks say to each other. All of it goes to or from rank 0, so there is no ring to close."""

import asyncio
from collections.abc import Callable, Iterable
from typing import TypeVar

from msgspec import Raw, Struct, msgpack

from aserve.core.messages import Failed, Load, Report, Unload, Unloaded
from aserve.core.steps import StepPlan, StepResult

T = TypeVar("T")
Send = Callable[[Iterable[int], Struct], None]


class Run(Struct, tag=True):
    plan: StepPlan


class Sampled(Struct, tag=True):
    result: StepResult


class Share(Struct, tag=True):
    """One rank's part of a gathering on the way to rank 0, and every part on the way back."""

    parts: dict[int, Raw]


class Exit(Struct, tag=True):
    """From rank 0, an order; to it, the last thing that a rank says."""


BetweenRanks = Load | Run | Sampled | Share | Report | Failed | Unload | Unloaded | Exit


class Relay:
    """This rank's line to the others that serve the same model."""

    def __init__(self, rank: int, ranks: int, send: Send, wake: Callable[[], None]) -> None:
        self.rank = rank
        self.followers = range(1, ranks)
        self.send = send
        self.wake = wake  # look for messages now
        self.shares: asyncio.Queue[Share] = asyncio.Queue()

    async def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank. No rank returns before all have called."""
        parts = {self.rank: Raw(msgpack.encode(value))}
        if self.rank == 0:
            for _ in self.followers:
                parts |= (await self.shares.get()).parts
            self.send(self.followers, Share(parts))
        else:
            self.send([0], Share(parts))
            parts = (await self.shares.get()).parts
        return [msgpack.decode(parts[rank], type=type(value)) for rank in sorted(parts)]
