"""One replica: a set of ranks under one launcher, which fail together and are replaced together."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import Literal

from aserve.core.errors import EngineError, StartupError
from aserve.core.messages import Counters, Load, Output, Progress, Ready, Submit
from aserve.core.sampling import Sampling
from aserve.workers.deployment import Deployment
from aserve.workers.pool import Workers
from aserve.workers.trace import TraceFile

logger = logging.getLogger(__name__)
State = Literal["starting", "ready", "sleeping", "restarting", "failed", "closed"]

FAILURES_TO_GIVE_UP = 8
_PROBE_ID = 1 << 62  # above that of any request


class Supervisor:
    ready: Ready  # of the ranks that started last

    def __init__(
        self,
        load: Load,
        workers: Workers,
        trace: TraceFile | None,
        on_output: Callable[[Output], None],
        on_progress: Callable[[Progress], None],
    ) -> None:
        self.load = load
        size = load.options.dp
        self.groups = range(load.replica * size, (load.replica + 1) * size)  # among all replicas'
        self.state: State = "starting"
        self.deployment: Deployment | None = None
        self.loading = False
        self.counters = [Counters()] * size
        self.generated_tokens = [0] * size
        self.restarts = self.preemptions = self.drafted_tokens = self.accepted_tokens = 0
        self.encoded_images = 0
        self._workers, self._trace = workers, trace
        self._on_output, self._on_progress = on_output, on_progress
        self._fruitless = 0  # failures since these ranks last delivered a token
        self._probed: asyncio.Future[str] | None = None  # the probe's error, empty if it had none

    async def start(self) -> None:
        await self._deploy()
        self.state = "ready"

    async def failure(self) -> EngineError:
        """Returns when the ranks have failed. Raises if they cannot be replaced."""
        assert self.deployment
        failure = await self.deployment.failure()
        if not self.deployment.restartable:
            raise EngineError(f"{failure} Only their launcher can start them again.")
        self.state = "restarting"
        self._fruitless += 1
        self.counters = [Counters(free_pages=self.ready.capacity.pages)] * len(self.groups)
        return failure

    async def replace(self, failure: Exception, waiting: Callable[[], int], probe: bool) -> None:
        """Start ranks until some work. Raises `EngineError` after too many failures in a row.

        The first token of a `waiting` request shows that they work. With none, or with `probe`,
        they are sent a request of their own.
        """
        began = time.monotonic()
        await self.close()
        while self.deployment is None:
            if (count := self._fruitless) >= FAILURES_TO_GIVE_UP:
                raise EngineError(f"Its ranks failed {count} times with no progress. {failure}")
            purpose = f" for {waiting()} open requests" if self.load.replicas == 1 else ""
            logger.error("%s Starting new ranks%s.", failure, purpose)
            self.restarts += 1
            try:
                deployment = await self._deploy(hurried=count == 1 and waiting() > 0)
                if probe or not waiting():
                    await self._probe(deployment)
            except (StartupError, EngineError) as error:
                await self.close()
                self._fruitless += 1
                failure = error
        seconds = time.monotonic() - began
        logger.warning("%sNew ranks are serving after %.1f s.", self.deployment.label, seconds)
        self.state = "ready"

    async def close(self) -> None:
        if self.deployment:
            await self.deployment.close()
            self.deployment = None

    async def _deploy(self, *, hurried: bool = False) -> Deployment:
        self.loading, self.load.hurried = True, hurried
        try:
            self.deployment = await Deployment.start(
                self.load,
                self._workers,
                on_output=self._take,
                on_progress=self._on_progress,
                trace=self._trace,
            )
        finally:
            self.loading = False
        self.ready = self.deployment.ready
        self.counters = [Counters(free_pages=self.ready.capacity.pages)] * len(self.groups)
        return self.deployment

    async def _probe(self, deployment: Deployment) -> None:
        """Let new ranks show that they work, so that past failures stop counting against them."""
        answer = self._probed = asyncio.get_running_loop().create_future()
        seconds = 2 * self.load.options.stall_timeout  # a stall is diagnosed first, and better
        deployment.send(Submit(_PROBE_ID, [0], 1, Sampling(max_tokens=1)))
        failure = asyncio.create_task(deployment.failure())
        try:
            await asyncio.wait(
                [answer, failure], timeout=seconds, return_when=asyncio.FIRST_COMPLETED
            )
        finally:
            self._probed = None
            failure.cancel()
        if failure.done():
            raise failure.result()
        if error := (answer.result() if answer.done() else f"It got no token in {seconds:g} s."):
            raise EngineError(f"{deployment.label}The new ranks failed a test request. {error}")
        self._fruitless = 0

    def _take(self, output: Output) -> None:
        if self.state != "ready":
            error = output.failed.get(_PROBE_ID, "")
            if self._probed and not self._probed.done() and (error or output.ids or output.vectors):
                self._probed.set_result(error)
            return
        counters, group = output.counters, output.group
        if output.ids or output.vectors:
            self._fruitless = 0
            self.generated_tokens[group] += len(output.ids)
        before = self.counters[group]
        self.preemptions += counters.preemptions - before.preemptions
        self.drafted_tokens += counters.drafted_tokens - before.drafted_tokens
        self.accepted_tokens += counters.accepted_tokens - before.accepted_tokens
        self.encoded_images += counters.encoded_images - before.encoded_images
        self.counters[group] = counters
        self._on_output(output)
