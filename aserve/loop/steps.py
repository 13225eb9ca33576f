"""The step loop. Every rank runs plans in order; rank 0 also makes them and streams the tokens."""

import asyncio
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

from msgspec import Struct

from aserve.comm.pace import EAGER, RELAXED, backing_off
from aserve.core.errors import RequestError
from aserve.core.messages import Abort, Output, Submit
from aserve.core.steps import StepPlan, StepResult
from aserve.loop.device import DeviceThread
from aserve.pp.relay import Relay, Run, Sampled
from aserve.sched.scheduler import Scheduler

if TYPE_CHECKING:
    from aserve.pp.stage import Stage


class Follower:
    """A rank's steps, from the plan's arrival to the result's departure."""

    def __init__(self, stage: "Stage", device: DeviceThread, relay: Relay) -> None:
        self.began = False  # every rank gets every plan, so they agree on this once they stop
        self.stopped = False
        self._stage = stage
        self._device = device
        self._relay = relay
        self._launched: asyncio.Queue[asyncio.Future[Any]] = asyncio.Queue()
        self._unfinished = 0
        self._planned_at = self._finished_at = time.monotonic()

    def receive(self, message: Struct) -> None:
        assert isinstance(message, Run)
        self._launch(message.plan)

    async def run(self) -> NoReturn:
        try:
            while True:
                outcome = await (await self._launched.get())
                # The wait is queued this late so that the next step's launch is ahead of it.
                if not isinstance(outcome, StepResult):
                    outcome = await self._device.call(self._stage.wait, outcome)
                self._unfinished -= 1
                self._finished_at = time.monotonic()
                if self._stage.placement.reports:
                    self._report(outcome)
                self._relay.wake()
        finally:
            while not self._launched.empty():
                if not (launch := self._launched.get_nowait()).cancel():
                    launch.exception()  # or asyncio logs it, beside the failure that caused it

    def awaited(self) -> str:
        """What the loop waits for while the device thread has nothing to do."""
        return ""

    def poll_period(self) -> float:
        """How soon to look for messages. Only a device with nothing to do is kept waiting."""
        if self._unfinished:
            return RELAXED
        # After the first stage a plan comes well before its activations, and eager polling would
        # only take a core from the rank that is waking to receive this one's.
        return backing_off(self._finished_at if self._stage.placement.embeds else self._planned_at)

    def _launch(self, plan: StepPlan) -> None:
        self.began = True
        self._unfinished += 1
        self._planned_at = time.monotonic()
        self._launched.put_nowait(self._device.call(self._stage.launch, plan))

    def _report(self, result: StepResult) -> None:
        self._relay.send([0], Sampled(result))


class Leader(Follower):
    def __init__(
        self,
        stage: "Stage",
        device: DeviceThread,
        relay: Relay,
        scheduler: Scheduler,
        emit: Callable[[Output], None],
    ) -> None:
        super().__init__(stage, device, relay)
        self._scheduler = scheduler
        self._emit = emit
        self._news = asyncio.Event()
        self._refused: dict[int, str] = {}

    def receive(self, message: Struct) -> None:
        match message:
            case Sampled():
                return self._report(message.result)
            case Abort():
                self._scheduler.abort(message.id)
            case Submit():
                try:
                    self._scheduler.submit(message)
                except RequestError as error:
                    self._refused[message.id] = str(error)
        self._news.set()

    async def admit(self) -> NoReturn:
        """Plan once for all the requests that came in one read."""
        while True:
            self._emit(Output(failed=self._refused, counters=self._scheduler.counters()))
            self._refused = {}
            await self._news.wait()
            self._news.clear()
            self._plan()

    def awaited(self) -> str:
        if (step := self._scheduler.oldest_in_flight) is None:
            return ""
        return f"wait for the last stage's result of step {step}"

    def poll_period(self) -> float:
        if self._unfinished:
            return RELAXED
        return float("inf") if self._scheduler.idle else EAGER

    def _report(self, result: StepResult) -> None:
        output = self._scheduler.retire(result)
        self._plan()  # first, because the device is waiting and the frontend is not
        self._emit(output)

    def _plan(self) -> None:
        # `admit` may already be due when it is cancelled, and no other rank would run its plan.
        while not self.stopped and (plan := self._scheduler.plan()):
            self._launch(plan)
            if self._relay.followers:
                self._relay.send(self._relay.followers, Run(plan))
