"""The scheduler of a pooling model. A pack is computed whole in one step, so nothing is cached."""

from collections import deque

from aserve.core.capacity import Capacity
from aserve.core.messages import Counters, Output, Submit
from aserve.core.pooling import InputSpan, PoolingPlan, PoolingResult
from aserve.core.steps import StepResult

_STEPS_IN_FLIGHT = 2  # so that the device always has the next one queued
_NOT_FINITE = "The model's output is not finite. If its dtype is float16, use bfloat16 or float32."


class PoolingScheduler:
    def __init__(self, capacity: Capacity) -> None:
        self._capacity = capacity
        self._waiting: dict[int, Submit] = {}  # in order of arrival
        self._in_flight: deque[dict[int, range]] = deque()  # by step: each pack's inputs in it
        self._retired = 0

    @property
    def oldest_in_flight(self) -> int | None:
        return self._retired if self._in_flight else None

    def submit(self, pack: Submit) -> None:
        if not pack.spans:  # a plain prompt, such as the supervisor's probe, is one input
            pack.spans = [InputSpan(len(pack.tokens), len(pack.tokens))]
        self._waiting[pack.id] = pack

    def abort(self, id: int) -> None:
        """A pack that is in flight runs to its end, and the frontend drops its result."""
        self._waiting.pop(id, None)

    def plan(self) -> PoolingPlan | None:
        """As many of the oldest packs as fit. One input that exceeds a step runs alone."""
        if not self._waiting or len(self._in_flight) == _STEPS_IN_FLIGHT:
            return None
        plan = PoolingPlan(number=self._retired + len(self._in_flight), tokens=[], spans=[])
        places: dict[int, range] = {}
        for pack in self._waiting.values():
            inputs, tokens = len(plan.spans) + len(pack.spans), len(plan.tokens) + len(pack.tokens)
            if places and (inputs > self._capacity.rows or tokens > self._capacity.step_tokens):
                break
            places[pack.id] = range(len(plan.spans), inputs)
            plan.tokens += pack.tokens
            plan.spans += pack.spans
        for id in places:
            del self._waiting[id]
        self._in_flight.append(places)
        return plan

    def retire(self, result: StepResult) -> Output:
        assert isinstance(result, PoolingResult) and result.number == self._retired
        places = self._in_flight.popleft()
        self._retired += 1
        size = len(result.vectors) // sum(map(len, places.values()))
        output = Output(counters=self.counters())
        for id, inputs in places.items():
            if any(index in inputs for index in result.void):
                output.failed[id] = _NOT_FINITE
            else:
                output.vectors[id] = result.vectors[inputs.start * size : inputs.stop * size]
        return output

    def counters(self) -> Counters:
        running = sum(map(len, self._in_flight))
        return Counters(running=running, waiting=len(self._waiting), steps=self._retired)
