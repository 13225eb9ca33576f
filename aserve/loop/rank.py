"""A rank's life: it routes messages, and serves one model after another until the frontend goes."""

import asyncio
import socket
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

from msgspec import Struct

from aserve.core.messages import Failed, Load, Report, ToFrontend, ToRanks, Unload, Unloaded
from aserve.core.wire import Wire
from aserve.loop import heap
from aserve.loop.device import DeviceThread
from aserve.loop.service import Service
from aserve.pp.relay import BetweenRanks, Exit, Relay

if TYPE_CHECKING:
    from mpi4py import MPI

    from aserve.pp.stage import Stage

_FAREWELL_SECONDS = 2.0


class Rank:
    def __init__(self, world: "MPI.Comm | None", stage_type: "Callable[[], type[Stage]]") -> None:
        self._rank, size = (0, 1) if world is None else (world.Get_rank(), world.Get_size())
        self._others = range(1, size)
        self._device = DeviceThread()
        self._stage_type = self._device.call(heap.without_collections, stage_type)
        self._jobs = asyncio.TaskGroup()
        self._service: Service | None = None
        self._followers = range(0)  # the other ranks that the present model uses
        self._answers: asyncio.Queue[Unloaded] = asyncio.Queue()
        self._farewells: asyncio.Queue[Exit] = asyncio.Queue()
        self._ending = asyncio.Event()
        self._channel = self._pump = None
        if world is not None:
            from aserve.comm.channel import Channel
            from aserve.comm.pump import Pump

            self._channel = Channel(world, BetweenRanks, self._from_rank)
            self._pump = Pump(world, self._channel, self._poll_period)

    async def run(self, frontend: socket.socket | None) -> bool:
        """Returns with the pump retired: true if every rank has sent its last message."""
        parted = False
        async with self._jobs:
            pump = self._pump and self._jobs.create_task(self._pump.run())
            if frontend is not None:
                self._front = Wire(ToRanks, self._obey, self._ending.set)
                await self._front.attach(frontend)
            if frontend is not None or self._rank != 0:
                await self._ending.wait()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._take_leave(), _FAREWELL_SECONDS)
                parted = True
            if pump:
                pump.cancel()
        return parted

    async def _take_leave(self) -> None:
        # The model is not freed: the end of the process does that, even if the device has hung.
        if self._service is not None:
            self._service.stop()
        if self._rank == 0:
            self._send(self._others, Exit())
            for _ in self._others:
                await self._farewells.get()
        else:
            self._send([0], Exit())
        while self._channel is not None and self._channel.transferring:  # noqa: ASYNC110
            await asyncio.sleep(0.001)

    def _from_rank(self, source: int, message: BetweenRanks) -> None:
        match message:
            case Exit():
                self._farewells.put_nowait(message)
                self._ending.set()
            case Report() | Failed():
                self._tell_front(message)
            case Unloaded():
                self._answers.put_nowait(message)
            case _:
                self._obey(message)

    def _obey(self, message: Struct) -> None:
        if self._ending.is_set():
            return
        if isinstance(message, Load):
            relay = Relay(self._rank, message.options.ranks, self._send, self._wake)
            self._followers = relay.followers if self._rank == 0 else range(0)
            self._send(self._followers, message)
            self._service = Service(
                message, relay, self._device, self._stage_type, self._tell_front
            )
        elif isinstance(message, Unload):
            assert self._service is not None
            # At once: a plan made after this message would reach no other rank.
            self._service.stop()
            self._send(self._followers, message)
            self._unloading = asyncio.create_task(self._unload())
        elif self._service is not None:
            self._service.receive(message)

    async def _unload(self) -> None:
        assert self._service is not None
        await self._service.close()
        self._service = None
        await self._device.call(heap.give_back)
        for _ in self._followers:
            await self._answers.get()
        self._tell_front(Unloaded())

    def _tell_front(self, message: ToFrontend) -> None:
        if self._rank == 0:
            self._front.send(message)
        elif not self._ending.is_set():
            self._send([0], message)

    def _send(self, ranks: Iterable[int], message: Struct) -> None:
        if self._channel is not None:
            self._channel.send(ranks, message)
            self._wake()

    def _wake(self) -> None:
        if self._pump is not None:
            self._pump.wake()

    def _poll_period(self) -> float:
        if self._service is None or not (self._rank or self._followers):
            return float("inf")
        return self._service.poll_period()
