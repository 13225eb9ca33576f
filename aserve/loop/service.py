"""One model on one rank: start it together with the other ranks, serve it, and free it."""

import asyncio
import os
import time
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec import Struct

from aserve.comm.hosts import local_host_info
from aserve.core.errors import StartupError
from aserve.core.messages import Failed, Load, Progress, RankInfo, Ready, ToFrontend
from aserve.loop import heap
from aserve.loop.device import DeviceThread
from aserve.loop.heartbeat import Heartbeat
from aserve.loop.steps import Follower, Leader
from aserve.pp.relay import Relay, Share
from aserve.pp.timeline import Timeline
from aserve.sched.scheduler import Scheduler

if TYPE_CHECKING:
    from aserve.pp.stage import Stage

T = TypeVar("T")


class Service:
    def __init__(
        self,
        load: Load,
        relay: Relay,
        device: DeviceThread,
        stage_type: "asyncio.Future[type[Stage]]",
        tell_front: Callable[[ToFrontend], None],
    ) -> None:
        self._load = load
        self._relay = relay
        self._device = device
        self._stage_type = stage_type
        self._tell_front = tell_front
        self._loop = asyncio.get_running_loop()
        self._timeline = Timeline(traced=load.options.trace is not None)
        self._heartbeat = Heartbeat(relay.rank, load.options, device, self._timeline, tell_front)
        self._stage: Stage | None = None
        self._steps: Follower | None = None
        self._phase_seconds: dict[str, float] = {}
        self._closing = False
        self._task = asyncio.create_task(self._run())

    def receive(self, message: Struct) -> None:
        if isinstance(message, Share):
            self._relay.shares.put_nowait(message)
        elif self._steps is not None and not self._closing:
            self._steps.receive(message)

    def poll_period(self) -> float:
        return self._steps.poll_period() if self._steps else float("inf")

    def stop(self) -> None:
        """Take no more work. Steps that are queued on the device thread still run."""
        self._closing = True
        self._task.cancel()
        self._relay.shares = asyncio.Queue()  # without what start-up has left unread
        if self._steps is not None:
            self._steps.stopped = True

    async def close(self) -> None:
        await asyncio.wait([self._task])
        try:
            if self._stage is not None:
                if self._steps is not None and self._steps.began:
                    # Closing a connection drops what its peer has yet to read.
                    await self._device.call(self._stage.finish)
                    await self._relay.gather(None)
                await self._device.call(self._stage.close)
        except Exception as error:
            self._tell_front(describe_failure(self._relay.rank, error))
        self._heartbeat.beat()  # with the last of the trace

    async def _run(self) -> None:
        try:
            async with asyncio.TaskGroup() as jobs:
                jobs.create_task(self._heartbeat.run())
                steps = await self._start()
                self._heartbeat.watch(steps.awaited)
                if isinstance(steps, Leader):
                    jobs.create_task(steps.admit())
                await steps.run()
        except BaseExceptionGroup as errors:  # a panic in a Rust library is no `Exception`
            self._tell_front(describe_failure(self._relay.rank, errors.exceptions[0]))

    async def _start(self) -> Follower:
        relay, load = self._relay, self._load
        started = time.monotonic()
        stage_type = await asyncio.shield(self._stage_type)
        self._phase_seconds["import"] = time.monotonic() - started
        hosts = await relay.gather(local_host_info())
        stage = self._stage = stage_type(load, relay.rank, hosts, self._timeline)
        openings = await relay.gather(await self._phase("device", stage.open))
        if relay.followers:
            await self._phase("connect", stage.connect, openings)
        # Ranks may share memory, so none measures it while another allocates.
        await self._phase("weights", stage.load_weights, self._progress)
        await relay.gather(None)
        room = await relay.gather(await self._phase("measure", stage.measure))
        capacity = await self._phase("warm-up", stage.start, min(room))
        heap.settle()
        if relay.rank == 0:
            speculates = load.options.speculative is not None
            scheduler = Scheduler(capacity, load.options.pp, speculates=speculates)
            self._steps = Leader(stage, self._device, relay, scheduler, self._tell_front)
        else:
            self._steps = Follower(stage, self._device, relay)
        layers = stage.placement.layers
        info = RankInfo(
            rank=relay.rank,
            pid=os.getpid(),
            host=hosts[relay.rank].host,
            layers=(layers.start, layers.stop),
            path=stage.path,
        )
        ranks = await relay.gather(info)
        if relay.rank == 0:
            phases = self._phase_seconds
            self._tell_front(Ready(capacity=capacity, ranks=ranks, phase_seconds=phases))
        return self._steps

    async def _phase(self, name: str, function: Callable[..., T], *arguments: Any) -> T:
        def job() -> T:
            with self._timeline.doing(f"start-up: {name}", "setup"):
                return function(*arguments)

        started = time.monotonic()
        outcome = await self._device.call(job)
        self._phase_seconds[name] = time.monotonic() - started
        return outcome

    def _progress(self, phase: str, done: int, total: int) -> None:
        """Called on the device thread, which makes it the place to break off a long load."""
        if self._closing:
            raise StartupError("The model was closed while it started.")
        self._timeline.advances += 1
        if self._relay.rank == 0:
            self._loop.call_soon_threadsafe(self._tell_front, Progress(phase, done, total))


def describe_failure(rank: int, error: BaseException) -> Failed:
    if isinstance(error, StartupError):
        return Failed(rank=rank, reason=str(error))
    reason = f"{type(error).__name__}: {error}"
    return Failed(rank=rank, reason=reason, traceback="".join(traceback.format_exception(error)))
