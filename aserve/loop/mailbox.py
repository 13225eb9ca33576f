"""A rank's messages: MPI to the other ranks, and on rank 0 a socket to the frontend.

Arrivals are only put in queues here. The coroutines act on them.
"""

import asyncio
import socket
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar

from msgspec import Raw, Struct, msgpack

from aserve.comm.pace import RELAXED, Pace
from aserve.core.messages import Done, Failed, Load, Output, Report, ToFrontend, ToRanks, Unload
from aserve.core.wire import Wire
from aserve.pp.relay import Arrived, BetweenRanks, Exit, Gathered

if TYPE_CHECKING:
    from mpi4py import MPI

T = TypeVar("T")
_FAREWELL_SECONDS = 2.0


class Unloading(Exception):
    """The order to unload the model came in place of the message that was awaited."""


class Mailbox:
    def __init__(self, world: "MPI.Comm | None") -> None:
        """A lone rank has no `world`, and never loads MPI."""
        self.rank, self._size = (0, 1) if world is None else (world.Get_rank(), world.Get_size())
        self.others = range(0)  # on rank 0: the other ranks that the present model uses
        self.inbox: asyncio.Queue[Struct] = asyncio.Queue()  # for `run_steps`, in order of arrival
        self.outbox: asyncio.Queue[ToFrontend] = asyncio.Queue()  # for `stream_tokens`
        self.unloading = False  # set as soon as the order arrives, to break off a long start-up
        self.dismissed = asyncio.Event()  # the frontend has gone, so the process is to exit
        self.pace = Pace(leader=self.rank == 0)
        self._farewells = 0
        self._arrivals = asyncio.Semaphore(0)
        self._frontend: Wire | None = None
        self._channel = self.pump = None
        if world is not None:
            from aserve.comm.channel import Channel
            from aserve.comm.pump import Pump

            self._channel = Channel(world, BetweenRanks, lambda _, message: self._route(message))
            self.pump = Pump(world, self._channel, self.pace.period)

    async def connect(self, frontend: socket.socket | None) -> None:
        if frontend is not None:
            self._frontend = await Wire(ToRanks, self._route, self.dismissed.set).attach(frontend)
        elif self.rank == 0:
            self.dismissed.set()

    def send(self, ranks: Iterable[int], message: Struct) -> None:
        if self._channel is not None and ranks:
            self._channel.send(ranks, message)
            if self._channel.transferring:
                self.wake_pump()

    def send_to(self, rank: int, message: Struct) -> None:
        """That rank may be this one."""
        if rank == self.rank:
            self.inbox.put_nowait(message)
        else:
            self.send([rank], message)

    def send_to_frontend(self, message: ToFrontend) -> None:
        """The other ranks reach the frontend through rank 0."""
        if self._frontend is not None:
            self._frontend.send(message)
        elif self.rank != 0:
            self.send([0], message)

    def wake_pump(self) -> None:
        if self.pump is not None:
            self.pump.wake()

    async def take_all(self) -> list[Struct]:
        return [
            await self.inbox.get(),
            *(self.inbox.get_nowait() for _ in range(self.inbox.qsize())),
        ]

    async def expect(self, *kinds: type[T]) -> T:
        """The next message of such a kind. Earlier ones were for a model that is closing."""
        while not isinstance(message := await self.inbox.get(), kinds):
            if isinstance(message, Unload):
                raise Unloading
        return message

    async def gather(self, value: T) -> list[T]:
        """Every rank's value, on each of the model's ranks. None returns before all have called."""
        parts = {self.rank: Raw(msgpack.encode(value))}
        if self.rank == 0:
            for _ in self.others:
                parts |= (await self.expect(Gathered)).parts
            self.send(self.others, Gathered(parts))
        else:
            self.send([0], Gathered(parts))
            parts = (await self.expect(Gathered)).parts
        return [msgpack.decode(parts[rank], type=type(value)) for rank in sorted(parts)]

    async def barrier(self) -> None:
        """Wait for all of the model's ranks. Unlike `gather`, it leaves the inbox as it is."""
        if self.rank == 0:
            for _ in self.others:
                await self._arrivals.acquire()
            self.send(self.others, Arrived())
        else:
            self.send([0], Arrived())
            await self._arrivals.acquire()

    async def take_leave(self) -> bool:
        """Poll MPI until the rank is dismissed. True if every rank then confirms that it exits."""
        if (channel := self._channel) is None:
            await self.dismissed.wait()
            return True
        while not self.dismissed.is_set():  # after a failure, whose report has to reach rank 0
            channel.poll()
            await asyncio.sleep(RELAXED)
        others = range(1, self._size) if self.rank == 0 else [0]
        channel.send(others, Exit())
        with suppress(TimeoutError):
            async with asyncio.timeout(_FAREWELL_SECONDS):
                while self._farewells < len(others) or channel.transferring:
                    channel.poll()
                    await asyncio.sleep(RELAXED)
                return True
        return False

    def _route(self, message: Struct) -> None:
        if isinstance(message, Exit):
            self._farewells += 1
            self.dismissed.set()
        elif isinstance(message, Arrived):
            self._arrivals.release()
        elif isinstance(message, Report | Failed | Output | Done):
            self.outbox.put_nowait(message)
        else:
            if isinstance(message, Load | Unload):
                self.unloading = isinstance(message, Unload)
            self.inbox.put_nowait(message)
