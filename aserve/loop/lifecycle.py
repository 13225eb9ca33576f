"""One model on one rank: start it together with the other ranks, and free it again."""

import asyncio
import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from aserve.comm.hosts import local_host_info
from aserve.core.capacity import CacheSizes, Capacity
from aserve.core.errors import StartupError
from aserve.core.logs import configure_logs
from aserve.core.messages import Load, Progress, RankInfo, Ready, Unload, Unloaded
from aserve.loop import heap
from aserve.loop.heartbeat import Heartbeat
from aserve.loop.mailbox import Mailbox
from aserve.loop.steps import RankThreads, StepLauncher
from aserve.pp.timeline import Timeline

if TYPE_CHECKING:
    from aserve.pp.stage import Stage

T = TypeVar("T")


class Started(NamedTuple):
    launcher: StepLauncher
    capacity: Capacity


class ModelLifecycle:
    def __init__(self, load: Load, mailbox: Mailbox, threads: RankThreads) -> None:
        configure_logs(load.options.log_level, load.options.log_format, rank=mailbox.rank)
        self._load = load
        self._mailbox = mailbox
        self._threads = threads
        self._loop = asyncio.get_running_loop()
        self._timeline = timeline = Timeline(traced=load.options.trace is not None)
        self._tell_frontend = tell = mailbox.outbox.put_nowait
        self.heartbeat = Heartbeat(mailbox.rank, load.options, threads.device, timeline, tell)
        self._stage: Stage | None = None
        self._serving = False
        self._phase_seconds: dict[str, float] = {}

    async def start(self, imported: "asyncio.Future[type[Stage]]") -> Started:
        """Raises `Unloading` if the frontend gives up first."""
        mailbox, load = self._mailbox, self._load
        mailbox.pace.busy += 1
        mailbox.wake_pump()
        if mailbox.rank == 0:
            mailbox.others = range(1, load.options.ranks)
            mailbox.pace.sole_leader = load.options.dp == 1
            mailbox.send(mailbox.others, load)
        began = time.monotonic()
        stage_type = await asyncio.shield(imported)
        self._phase_seconds["import"] = time.monotonic() - began
        gpus = load.options.ranks > 1 and load.options.device != "cpu"
        hosts = await mailbox.gather(await self._threads.device.call(local_host_info, gpus))
        stage = self._stage = stage_type(load, mailbox.rank, hosts, self._timeline)
        addresses = await mailbox.gather(await self._phase("device", stage.open))
        if len(hosts) > 1:
            await self._phase("connect", stage.connect, addresses)
        runner = await self._phase("weights", stage.load_model, self._progress)
        await mailbox.gather(None)  # ranks may share memory: none measures while another allocates
        sizes = await mailbox.gather(await self._phase("measure", runner.measure))
        least = CacheSizes(*map(min, zip(*sizes, strict=True)))
        capacity = await self._phase("warm-up", runner.start, least)
        heap.settle()
        info = RankInfo(
            rank=mailbox.rank,
            pid=os.getpid(),
            host=hosts[mailbox.rank].host,
            layers=(runner.layers.start, runner.layers.stop),
            path=runner.path | stage.path,
        )
        ranks = await mailbox.gather(info)
        await mailbox.barrier()  # a rank that is still in `gather` would drop its leader's plans
        if mailbox.rank == 0:
            phases, warnings = self._phase_seconds, runner.warnings
            self._tell_frontend(
                Ready(capacity=capacity, ranks=ranks, phase_seconds=phases, warnings=warnings)
            )
        self._serving = True
        mailbox.pace.busy -= 1
        launcher = StepLauncher(
            runner, stage.placement, self._threads, self._timeline, mailbox.pace,
            compiled=load.options.compile,
        )  # fmt: skip
        return Started(launcher, capacity)

    async def close(self, launched: "asyncio.Queue[Any]") -> None:
        """Let the steps in `launched` finish, free the model, and confirm that to the frontend."""
        mailbox, device = self._mailbox, self._threads.device
        if self._stage is None or not self._serving:
            mailbox.send(mailbox.others, Unload())
        else:
            mailbox.send(self._stage.placement.followers, Unload())  # it follows the last plan
            mailbox.pace.busy += 1
            mailbox.wake_pump()
            await launched.join()
            await mailbox.barrier()  # closing a connection drops what its peer has yet to read
        heap.thaw()
        if self._stage is not None:
            await device.call(self._stage.close)
        self._stage = None
        await device.call(heap.give_back)
        self.heartbeat.beat()  # with the last of the trace
        for _ in mailbox.others:
            await mailbox.expect(Unloaded)
        self._tell_frontend(Unloaded())
        mailbox.pace.busy -= 1

    async def _phase(self, name: str, function: Callable[..., T], *arguments: Any) -> T:
        def job() -> T:
            with self._timeline.doing(f"start-up: {name}", "setup"):
                return function(*arguments)

        began = time.monotonic()
        outcome = await self._threads.device.call(job)
        self._phase_seconds[name] = time.monotonic() - began
        return outcome

    def _progress(self, phase: str, done: int, total: int) -> None:
        """Called on the device thread, which makes it the place to break off a long load."""
        if self._mailbox.unloading:
            raise StartupError("The model was closed while it started.")
        self._timeline.advances += 1
        if self._mailbox.rank == 0:
            self._loop.call_soon_threadsafe(self._tell_frontend, Progress(phase, done, total))
