"""A model's steps on one rank: launched in order on the device thread, and awaited on another.

The second thread only waits for CUDA events, so that no launch queues behind a wait for the GPU.
"""

import asyncio
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, cast

from aserve.comm.pace import Pace
from aserve.core.errors import EngineError
from aserve.core.messages import Command, Done
from aserve.core.placement import Placement
from aserve.core.steps import StepPlan, StepResult
from aserve.loop.threads import JobThread
from aserve.pp.timeline import Kind, Timeline

if TYPE_CHECKING:
    from aserve.pooling.executor import PendingVectors
    from aserve.pooling.runner import PoolingRunner
    from aserve.runner.pending import PendingStep
    from aserve.runner.runner import Runner


class RankThreads(NamedTuple):
    device: JobThread  # does all CUDA work
    waiter: JobThread


class LaunchedStep(NamedTuple):
    launcher: "StepLauncher"
    result: asyncio.Future[StepResult]

    def abandon(self) -> None:
        """Without this, asyncio would log its failure beside the earlier one that caused it."""
        if not self.result.cancel():
            self.result.exception()


class StepLauncher:
    def __init__(
        self,
        runner: "Runner | PoolingRunner",
        placement: Placement,
        threads: RankThreads,
        timeline: Timeline,
        pace: Pace,
        *,
        compiled: bool,
    ) -> None:
        self.placement = placement
        self._runner = runner
        self._threads = threads
        self._timeline = timeline
        self._pace = pace
        self._launch_kind: Kind = "cpu" if compiled else "gpu"  # a new shape may compile
        self._launched = 0

    def launch(self, plan: StepPlan) -> LaunchedStep:
        self._pace.busy += 1
        self._pace.plan_likely_since = time.monotonic()
        device, waiter = self._threads
        if self._runner.executor.asynchronous:
            return LaunchedStep(self, waiter.call(self._wait, device.hand_over(self._queue, plan)))
        return LaunchedStep(self, device.call(self._compute, plan))

    async def result(self, step: LaunchedStep) -> StepResult:
        result = await step.result
        self._pace.busy -= 1
        # Only the first stage idles for want of a plan. Later stages get theirs well before the
        # activations, and polling eagerly would take a core from the rank that is to receive them.
        if self.placement.embeds:
            self._pace.plan_likely_since = time.monotonic()
        return result

    async def obey(self, command: Command) -> Done:
        """Call it only once every step that was launched has finished."""
        runner, timeline = cast("Runner", self._runner), self._timeline

        def advance() -> None:
            timeline.advances += 1

        def run() -> Done:
            with timeline.doing(command.action, "setup"):
                return runner.commands.run(command, advance)

        return await self._threads.device.call(run)

    def _compute(self, plan: StepPlan) -> StepResult:
        with self._timeline.doing("compute", "cpu", plan.number):
            return self._launch_in_order(plan).wait()

    def _queue(self, plan: StepPlan) -> "PendingStep | PendingVectors":
        with self._timeline.doing("launch", self._launch_kind, plan.number):
            return self._launch_in_order(plan)

    def _wait(self, queued: Callable[[], "PendingStep | PendingVectors"]) -> StepResult:
        pending = queued()
        with self._timeline.doing("wait for the GPU", "gpu", pending.number, waiter=True):
            return pending.wait()

    def _launch_in_order(self, plan: StepPlan) -> "PendingStep | PendingVectors":
        # Peers still wait for a failed step's tensors, and would take this step's for them.
        if plan.number != self._launched:
            raise EngineError(f"Step {plan.number} cannot run, for step {self._launched} failed.")
        pending = self._runner.executor.launch(plan)
        self._launched += 1
        return pending
