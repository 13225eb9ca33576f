"""One replica of a model on a pool's ranks, as the frontend sees it."""

import asyncio
import logging
from collections.abc import Callable
from typing import Self

from aserve.core.errors import EngineError, StartupError
from aserve.core.messages import (
    Abort,
    Command,
    Done,
    Failed,
    Load,
    Output,
    Progress,
    Ready,
    Report,
    Submit,
    ToFrontend,
    Unload,
    Unloaded,
)
from aserve.core.placement import check_layout
from aserve.core.wire import Wire
from aserve.workers.pool import Workers
from aserve.workers.trace import TraceFile
from aserve.workers.watchdog import Watchdog

log = logging.getLogger(__name__)

# After these it is quicker to replace the ranks than to wait for them.
_UNLOAD_SECONDS = 10.0
_BREAK_OFF_SECONDS = 3.0
_PRINT_SECONDS = 0.1
_EXIT_SECONDS = 0.1  # a dying process closes its sockets just before it counts as dead


class Deployment:
    """Lives on one event loop. After a failure, close it and start the same `Load` again."""

    ready: Ready

    def __init__(
        self,
        load: Load,
        workers: Workers | None,
        on_output: Callable[[Output], None],
        on_progress: Callable[[Progress], None],
        trace: TraceFile | None,
    ) -> None:
        # Begins each message, because a replica's ranks number themselves from 0.
        self.label = f"Replica {load.replica}: " if load.replicas > 1 else ""
        self._ranks, self._replica = load.options.ranks, load.replica
        self._on_output = on_output
        self._on_progress = on_progress
        self._owns_workers = workers is None
        self._workers = workers or Workers(self._ranks)
        self._launcher = self._workers._lend(self._ranks, load.replica, load.replicas)
        self._watchdog = Watchdog(load.options)
        self.busy_seconds = [0.0] * self._ranks  # by rank, as of its last heartbeat
        self._wire: Wire | None = None
        self._trace = trace
        self._watching: asyncio.Task[None] | None = None
        self._blaming: asyncio.Task[None] | None = None
        self._closing: asyncio.Task[None] | None = None
        self._answers: asyncio.Queue[Done | None] = asyncio.Queue()  # None after a failure
        self._reason = ""
        self._broken = False  # the ranks are fit for no other model
        self._started, self._failed, self._unloaded = (asyncio.Event() for _ in range(3))

    @classmethod
    async def start(
        cls,
        load: Load,
        workers: Workers | None,
        *,
        on_output: Callable[[Output], None],
        on_progress: Callable[[Progress], None],
        trace: TraceFile | None = None,
    ) -> Self:
        """Returns when a request would be served. Raises `StartupError`, having cleaned up."""
        check_layout(load.config, load.options)
        deployment = cls(load, workers, on_output, on_progress, trace)
        try:
            await deployment._load(load)
        except BaseException:
            await deployment.close()
            raise
        return deployment

    @property
    def restartable(self) -> bool:
        """False under the user's own launcher, where ranks that have failed cannot be replaced."""
        return self._workers._relaunches

    def send(self, message: Submit | Abort | Command) -> None:
        """Never blocks or raises. After a failure the message is dropped."""
        if self._wire is not None and self._closing is None:
            # Each write wakes rank 0, which plans and answers. A burst needs that only once.
            self._wire.send(message, batched=isinstance(message, Submit))

    async def run(self, command: Command) -> None:
        """Have every rank obey. Raises a refusal as `StartupError`, a failure as `EngineError`."""
        self.send(command)
        refusal = ""
        for _ in range(self._ranks):
            if self._failed.is_set() or (answer := await self._answers.get()) is None:
                raise await self.failure()
            refusal = refusal or answer.refusal
        if refusal:
            raise StartupError(refusal)

    async def failure(self) -> EngineError:
        """Returns when the ranks have died or stalled. No output follows."""
        await self._failed.wait()
        return EngineError(self.label + await self._explain())

    async def close(self) -> None:
        """Returns when the model's memory is free. Harmless twice."""
        self._closing = self._closing or asyncio.create_task(self._close())
        await asyncio.shield(self._closing)

    async def _load(self, load: Load) -> None:
        try:
            connection = await self._launcher.connect()
        except StartupError as error:
            self._broken = True
            raise StartupError(f"{self.label}{error}") from None
        self._wire = await Wire(ToFrontend, self._receive, self._lose).attach(connection)
        self._wire.send(load)
        self._watching = asyncio.create_task(self._watch())
        await self._started.wait()
        if self._failed.is_set():
            raise StartupError(self.label + await self._explain())
        on_gpu = self.ready.ranks[0].path.get("device", "").startswith("cuda")
        self._workers._keep_spare(by_default=on_gpu)

    def _receive(self, message: ToFrontend) -> None:
        listening = not (self._failed.is_set() or self._closing)
        match message:
            case Output() if listening:
                self._on_output(message)
            case Progress() if listening:
                self._on_progress(message)
            case Report():
                self._take_report(message)
            case Ready():
                self.ready = message
                for warning in message.warnings:
                    log.warning("%s%s", self.label, warning)
                self._watchdog.begin_serving()
                self._started.set()
            case Failed():
                self._take_failure(message)
            case Done():
                self._answers.put_nowait(message)
            case Unloaded():
                self._unloaded.set()

    def _take_report(self, report: Report) -> None:
        self._watchdog.hear(report)
        self._launcher.note(report.rank, report.pid)
        self.busy_seconds[report.rank] = report.busy_seconds
        if report.spans and self._trace is not None:
            self._trace.add(self._replica * self._ranks + report.rank, report.spans)

    def _take_failure(self, failed: Failed) -> None:
        if failed.traceback and not self._broken:
            self._blaming = asyncio.create_task(self._blame(failed, not self._failed.is_set()))
        named = self._ranks > 1 or failed.traceback
        reason = f"Rank {failed.rank} failed: {failed.reason}" if named else failed.reason
        self._fail(reason, broken=bool(failed.traceback) or self._watchdog.serving)

    async def _blame(self, failed: Failed, first: bool) -> None:
        """A rank may raise only because a peer has died. Other replicas stream while this waits."""
        if await self._launcher.wait_for_death(_EXIT_SECONDS) in (None, failed.rank):
            log.error("%sRank %d failed.\n%s", self.label, failed.rank, failed.traceback.rstrip())
        elif first:
            self._reason = ""

    def _lose(self) -> None:
        self._fail("", broken=True)

    def _fail(self, reason: str, *, broken: bool) -> None:
        if not self._failed.is_set():
            self._reason = reason
        self._failed.set()
        self._answers.put_nowait(None)
        self._started.set()
        if broken:
            self._broken = True
            self._unloaded.set()

    async def _explain(self) -> str:
        if self._blaming is not None:
            await asyncio.shield(self._blaming)
        if self._reason:
            return self._reason
        if self._workers._closed:
            return "The workers were closed."
        return f"The ranks have ended: {await self._launcher.cause_of_death()}"

    async def _watch(self) -> None:
        watchdog = self._watchdog
        while not self._failed.is_set():
            stalled = watchdog.tick()
            stopped = self._launcher.stopped() if watchdog.worried else []
            if stalled or stopped:
                signalled = "".join(f" A signal has stopped process {pid}." for pid in stopped)
                diagnosis = watchdog.summary() + signalled
                log.error("%s%s%s", self.label, diagnosis, watchdog.stacks().rstrip())
                self._launcher.print_stacks(watchdog.silent_pids)
                await asyncio.sleep(_PRINT_SECONDS)
                self._fail(diagnosis, broken=True)
            elif not self._launcher.alive:
                self._lose()
            await asyncio.sleep(watchdog.period)

    async def _close(self) -> None:
        try:
            if self._watching is not None:
                self._watching.cancel()
            if self._wire is not None:
                await self._unload(self._wire)
            if self._blaming is not None:
                await self._blaming
            if self._broken or self._owns_workers:
                for pause in self._launcher.ending(gently=not self._broken):
                    await asyncio.sleep(pause)
            if self._owns_workers:
                self._workers.close()
        finally:
            self._workers._take_back(self._replica)

    async def _unload(self, wire: Wire) -> None:
        seconds = _UNLOAD_SECONDS if self._started.is_set() else _BREAK_OFF_SECONDS
        try:
            if not self._broken:
                wire.send(Unload())
                async with asyncio.timeout(seconds):
                    await self._unloaded.wait()
        except TimeoutError:
            log.warning("The ranks took over %g s to unload, and are ended.", seconds)
            self._broken = True
        finally:
            wire.detach()
