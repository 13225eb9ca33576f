"""Continuous batching over a paged cache, with several steps in flight.

Requests are admitted in order of arrival, and the youngest is preempted when pages run out, so the
oldest always advances. Steps retire in the order in which they were planned.
"""

from collections import OrderedDict, deque
from itertools import chain

from aserve.core.capacity import Capacity
from aserve.core.errors import RequestError
from aserve.core.messages import Counters, Output, Submit
from aserve.core.steps import RowAdmission, StepPlan, StepResult
from aserve.sched.adapters import AdapterSlots
from aserve.sched.drafts import Speculation
from aserve.sched.images import EncoderSchedule
from aserve.sched.kv_cache import KVCacheManager
from aserve.sched.prefill_budget import prefill_budget
from aserve.sched.request import RequestState, StepInFlight


class Scheduler:
    def __init__(self, capacity: Capacity, stages: int = 1) -> None:
        self._capacity = capacity
        self._stages = stages
        # A lone stage finds its own samples in its token table, so a request can be planned again
        # at once. In a pipeline it waits until its token has come back from the last stage.
        self._overlaps = stages == 1
        self._cache = KVCacheManager(capacity)
        self._encoder = capacity.encoder and EncoderSchedule(capacity.encoder, capacity)
        self._adapters = AdapterSlots(capacity.adapter_slots)
        self._speculation = Speculation(capacity, self._cache, overlaps=self._overlaps)
        self._free_rows = list(reversed(range(capacity.rows)))
        self._waiting: OrderedDict[int, RequestState] = OrderedDict()
        self._running: dict[int, RequestState] = {}  # oldest first
        self._prefilling: RequestState | None = None  # the youngest, if its prompt is half planned
        self._decodable: list[RequestState] = []  # due a decode, unless they have stopped running
        self._in_flight: deque[StepInFlight] = deque()
        self._retired = 0
        self._preemptions = 0

    @property
    def idle(self) -> bool:
        return not (self._in_flight or self._running or self._waiting)

    @property
    def oldest_in_flight(self) -> int | None:
        return self._retired if self._in_flight else None

    def counters(self) -> Counters:
        return Counters(
            running=len(self._running),
            waiting=len(self._waiting),
            free_pages=self._cache.free_pages,
            steps=self._retired,
            preemptions=self._preemptions,
            drafted_tokens=self._speculation.drafted,
            accepted_tokens=self._speculation.accepted,
            encoded_images=self._encoder.encoded if self._encoder else 0,
        )

    def forget_prefixes(self) -> None:
        self._cache.forget_prefixes()
        if self._encoder:
            self._encoder.forget()

    def submit(self, submit: Submit) -> None:
        request = RequestState(submit, self._capacity.max_model_len)
        if not 0 < len(request.tokens) < request.limit:  # it would block the queue for ever
            raise RequestError(
                f"A request of {len(request.tokens)} tokens cannot be continued: "
                f"it needs at least 1, and fewer than {request.limit}."
            )
        if self._encoder and request.images:
            self._encoder.share_pixels(request)
        self._waiting[request.id] = request

    def abort(self, request_id: int) -> None:
        if request := self._running.get(request_id) or self._waiting.get(request_id):
            self._end(request)

    def plan(self) -> StepPlan | None:
        """The next step, or None until a request arrives or a step retires."""
        if len(self._in_flight) > self._stages:  # one for each stage, and one queued
            return None
        step = StepInFlight(self._retired + len(self._in_flight))
        plan = StepPlan(number=step.number)
        self._plan_decodes(step, plan)
        if self._prefilling or self._waiting:
            self._plan_prefills(step, plan)
        if not (plan.rows or plan.encodings or plan.admissions or plan.page_writes):
            return None
        if self._encoder:
            self._encoder.finish(plan)
        backlog = bool(self._prefilling or self._waiting)
        self._speculation.plan(plan, step, len(self._running), backlog=backlog)
        self._in_flight.append(step)
        if self._overlaps:
            self._decodable += [each for each in step.sampled if each.planned + 1 < each.limit]
        else:
            self._relay_samples(step, plan)
        return plan

    def retire(self, result: StepResult) -> Output:
        """Take in the oldest step's result, and say what the frontend should hear of it."""
        step = self._in_flight[0]
        assert result.number == step.number, "steps retire in order"
        output = Output(cached_tokens=step.cached_tokens, counters=Counters())
        output.admitted = step.admitted
        for request, scores in zip(step.scored, result.prompt_scores, strict=True):
            if not request.ended and (fresh := request.unreported(scores)):
                output.prompt_scores[request.id] = fresh
        self._take_tokens(self._correct_lengths(step, result), result, output)
        self._speculation.retire(step, result)
        if not self._overlaps:
            self._decodable += [each for each in step.sampled if each.running]
        if self._cache.frees_early:
            self._retire_pages(step)
        self._in_flight.popleft()
        self._retired += 1
        for request in step.leaving:
            self._release(request)
        output.counters = self.counters()
        return output

    def _correct_lengths(self, step: StepInFlight, result: StepResult) -> list[RequestState]:
        """Take back the tokens that were planned but not yielded. Returns each token's request."""
        if not result.yields:
            return step.sampled
        owners = []
        for request, count in zip(step.sampled, result.yields, strict=True):
            owners += [request] * count
            was_last = request.planned + 1 >= request.limit
            request.planned -= 1 + step.drafts.get(request, 0) - count
            if self._overlaps and was_last and request.planned + 1 < request.limit:
                self._decodable.append(request)
        return owners

    def _take_tokens(self, owners: list[RequestState], result: StepResult, output: Output) -> None:
        for index, (request, token) in enumerate(zip(owners, result.tokens, strict=True)):
            if request.ended:
                continue
            if index in result.failures:
                output.failed[request.id] = result.failures[index]
                self._end(request)
                continue
            if index in result.alternatives:
                output.alternatives[len(output.ids)] = result.alternatives[index]
            output.ids.append(request.id)
            output.tokens.append(token)
            output.logprobs.append(result.logprobs[index])
            request.tokens.append(token)
            if token in request.stops or len(request.tokens) == request.limit:
                output.finished[request.id] = "stop" if token in request.stops else "length"
                self._end(request)

    def _retire_pages(self, step: StepInFlight) -> None:
        size = self._capacity.page_size
        for request in step.sampled[: step.decodes]:
            # Groups free whole pages, so only a step that may have finished one can free any.
            if request.running and request.computed % size <= step.drafts.get(request, 0):
                self._cache.retire(request, request.computed)
        for request, end in step.prefill_ends.items():
            if request.running:
                self._cache.retire(request, min(end, request.computed))

    def _plan_decodes(self, step: StepInFlight, plan: StepPlan) -> None:
        due = self._decodable = [each for each in self._decodable if each.running]
        share = min(self._decode_share(), self._capacity.step_tokens)
        batch, self._decodable = due[:share], due[share:]
        if full := [each for each in batch if each.planned == each.reserved]:
            batch = self._grow(batch, full, plan)
        plan.rows = [each.row for each in batch]
        plan.starts = [each.planned for each in batch]
        plan.counts = [1] * len(batch)
        plan.sampled = list(range(len(batch)))
        for request in batch:
            request.planned += 1
            request.last_step = step.number
        step.sampled = batch
        step.decodes = len(batch)

    def _relay_samples(self, step: StepInFlight, plan: StepPlan) -> None:
        """Tell every stage what the last one decided: each decode's length, token and drafts."""
        for request, start in zip(step.sampled[: step.decodes], plan.starts, strict=False):
            plan.length_writes.append((request.row, start))
            plan.token_writes.append((request.row, start, request.tokens[-1]))
        for request, count in step.drafts.items():
            drafts = enumerate(request.drafts[:count], len(request.tokens))
            plan.token_writes += [(request.row, position, token) for position, token in drafts]

    def _decode_share(self) -> int:
        """How many decodes this step takes, so that they form one even batch for each stage."""
        due = len(self._decodable)
        if self._overlaps:
            return due
        batches = [step.decodes for step in self._in_flight if step.decodes]
        if len(batches) >= self._stages:
            return 0
        even = -(-(due + sum(batches)) // self._stages)
        return min(even, -(-due // (self._stages - len(batches))))

    def _grow(
        self, batch: list[RequestState], full: list[RequestState], plan: StepPlan
    ) -> list[RequestState]:
        """Give another page to each request in `full`. Returns what is left of the batch."""
        # Pages that are about to come back are worth a step's wait; a preemption costs more. A
        # request that runs alone always fits, once its steps in flight have retired.
        while (
            self._cache.can_grow < len(full)
            and len(self._running) > 1
            and not any(step.leaving for step in self._in_flight)
        ):
            self._preempt_youngest()
            full = [each for each in full if each.running]
        served = self._cache.can_grow
        for request in full[:served]:
            self._cache.reserve(request, request.planned + 1, 0, plan)
        self._decodable = [each for each in full[served:] + self._decodable if each.running]
        return [each for each in batch if each.running and each.planned < each.reserved]

    def _plan_prefills(self, step: StepInFlight, plan: StepPlan) -> None:
        room = self._capacity.step_tokens - step.decodes
        prompts = chain(filter(None, [self._prefilling]), self._waiting.values())
        budget = prefill_budget(self._capacity, self._stages, [*self._in_flight, step], prompts)
        pieces: list[tuple[RequestState, int]] = []
        while budget > 0 and (request := self._prefilling or self._admit(step, plan)):
            start, wanted = request.planned, min(request.planned + budget, len(request.tokens))
            if encoder := self._encoder if request.images else None:
                wanted = encoder.prepare(request, wanted, room, plan)
            end = self._cache.reserve(request, wanted, len(self._running) - 1, plan)
            if encoder:
                end = encoder.settle(request, end, plan)
            request.planned = end
            if end > start:
                pieces.append((request, start))
                budget, room = budget - (end - start), room - (end - start)
                # A layer writes the whole step's keys before it attends, so even a request that
                # is admitted to this same step may read these pages.
                self._cache.publish(request, end)
            if end < len(request.tokens):
                break
            self._prefilling = None
        for request, start in sorted(pieces, key=lambda piece: piece[0].planned - piece[1] > 1):
            end = step.prefill_ends[request] = request.planned
            request.last_step = step.number
            step.prefill_tokens += end - start
            if end == len(request.tokens):
                plan.sampled.append(len(plan.rows))
                step.sampled.append(request)
            if max(request.scored, start + 1) < min(end + 1, request.prompt_length):
                plan.scored.append(len(plan.rows))
                step.scored.append(request)
            plan.length_writes.append((request.row, start))
            plan.rows.append(request.row)
            plan.starts.append(start)
            plan.counts.append(end - start)

    def _admit(self, step: StepInFlight, plan: StepPlan) -> RequestState | None:
        request = self._adapters.next_request(self._waiting.values())
        if request is None or not self._free_rows or request.last_step >= self._retired:
            return None
        if not self._cache.admit(request, self._free_rows[-1], len(self._running), plan):
            return None
        row = self._free_rows.pop()
        request.running = True
        if request.last_step < 0:
            step.admitted.append(request.id)
        if request.planned and request.last_step < 0:
            step.cached_tokens[request.id] = min(request.planned, request.prompt_length)
        self._prefilling = self._running[request.id] = self._waiting.pop(request.id)
        admission = RowAdmission(row, [*request.tokens], request.prompt_length, request.sampling)
        admission.adapter_slot = self._adapters.acquire(request.sampling.adapter)
        admission.image_spans = request.image_spans
        plan.admissions.append(admission)
        return request

    def _preempt_youngest(self) -> None:
        request = next(reversed(self._running.values()))
        self._stop_running(request)
        self._waiting[request.id] = request
        self._waiting.move_to_end(request.id, last=False)
        self._preemptions += 1

    def _end(self, request: RequestState) -> None:
        request.ended = True
        if request.running:
            self._stop_running(request)
        else:
            del self._waiting[request.id]

    def _stop_running(self, request: RequestState) -> None:
        request.running = False
        del self._running[request.id]
        if request is self._prefilling:
            self._prefilling = None
        if request.last_step < self._retired:
            self._release(request)
        else:
            self._in_flight[request.last_step - self._retired].leaving.append(request)

    def _release(self, request: RequestState) -> None:
        self._cache.release(request, request.computed)
        self._adapters.release(request.sampling.adapter)
        self._free_rows.append(request.row)
