"""Continuous batching over a paged cache, with several steps in flight.

Requests are admitted in order of arrival, and the youngest is preempted when pages run out, so the
oldest always advances. Steps retire in the order in which they were planned.
"""

from collections import OrderedDict, deque
from itertools import chain

from aserve.core.errors import RequestError
from aserve.core.messages import Counters, Output, Submit
from aserve.core.steps import Admission, Capacity, StepPlan, StepResult
from aserve.sched import drafts
from aserve.sched.pages import PagePool
from aserve.sched.request import Request, Step


class Scheduler:
    def __init__(self, capacity: Capacity, stages: int = 1, *, speculates: bool = False) -> None:
        self._speculates = speculates
        self._capacity = capacity
        self._stages = stages
        # A lone stage finds its own samples in its token table, so a request can be planned again
        # at once. In a pipeline it waits until its token has come back from the last stage.
        self._looks_ahead = stages == 1
        self._pool = PagePool(capacity.pages, capacity.page_size)
        self._free_rows = list(reversed(range(capacity.rows)))
        self._waiting: OrderedDict[int, Request] = OrderedDict()
        self._running: dict[int, Request] = {}  # oldest first
        self._prefilling: list[Request] = []  # running, with known tokens still to plan
        self._decodable: list[Request] = []  # due a decode, unless they have stopped running
        self._in_flight: deque[Step] = deque()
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
            free_pages=self._pool.free,
            steps=self._retired,
            preemptions=self._preemptions,
        )

    def submit(self, submit: Submit) -> None:
        request = Request(submit, self._capacity.max_model_len, self._speculates)
        if not 0 < len(request.tokens) < request.limit:  # it would block the queue for ever
            raise RequestError(
                f"A request of {len(request.tokens)} tokens cannot be continued: "
                f"it needs at least 1, and fewer than {request.limit}."
            )
        self._waiting[request.id] = request

    def abort(self, request_id: int) -> None:
        if request := self._running.get(request_id) or self._waiting.get(request_id):
            self._end(request)

    def plan(self) -> StepPlan | None:
        """The next step, or None until a request arrives or a step retires."""
        if len(self._in_flight) > self._stages:  # one for each stage, and one queued
            return None
        step = Step(self._retired + len(self._in_flight))
        plan = StepPlan(number=step.number)
        self._plan_decodes(step, plan)
        if self._prefilling or self._waiting:
            self._plan_prefills(step, plan)
        elif self._speculates:
            self._plan_guesses(step, plan)
        if not plan.rows:
            return None
        self._in_flight.append(step)
        if self._looks_ahead:
            sure = (each for each in step.sampled if each not in step.drafted)
            self._decodable += [each for each in sure if each.planned + 1 < each.limit]
        return plan

    def retire(self, result: StepResult) -> Output:
        """Take in the oldest step's result, and say what the frontend should hear of it."""
        step = self._in_flight[0]
        assert result.number == step.number, "steps retire in order"
        output = Output(cached_tokens=step.cached_tokens, counters=Counters())
        for request, scores in zip(step.scored, result.prompt_scores, strict=True):
            if not request.ended and (fresh := request.unreported(scores)):
                output.prompt_scores[request.id] = fresh
        self._take_tokens(step, result, output)
        for request, first in step.drafted.items():
            assert request.drafter is not None
            request.drafter.learn(request.planned - first)
        waited = step.drafted if self._looks_ahead else dict.fromkeys(step.sampled)
        self._decodable += [each for each in waited if each.running]
        self._in_flight.popleft()
        self._retired += 1
        for request in step.leaving:
            self._release(request)
        output.counters = self.counters()
        return output

    def _take_tokens(self, step: Step, result: StepResult, output: Output) -> None:
        for index, (request, token) in enumerate(zip(step.sampled, result.tokens, strict=True)):
            if request.ended:
                continue
            if index in step.guesses:
                if step.guesses[index] != (len(request.tokens) - 1, request.tokens[-1]):
                    continue
                request.planned += 1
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

    def _plan_decodes(self, step: Step, plan: StepPlan) -> None:
        due = self._decodable = [each for each in self._decodable if each.running]
        share = min(self._decode_share(), self._capacity.step_tokens)
        batch, self._decodable = due[:share], due[share:]
        size = self._capacity.page_size
        if full := [each for each in batch if each.planned == len(each.lease.pages) * size]:
            batch = self._grow(batch, full, plan)
        if not self._looks_ahead:
            plan.token_writes = [(each.row, each.planned, each.tokens[-1]) for each in batch]
        plan.rows = [each.row for each in batch]
        plan.starts = [each.planned for each in batch]
        plan.counts = [1] * len(batch)
        plan.sampled = list(range(len(batch)))
        for request in batch:
            request.planned += 1
            request.last_step = step.number
        step.sampled = batch
        step.decodes = len(batch)

    def _plan_guesses(self, step: Step, plan: StepPlan) -> None:
        """Fill a small step with guesses. They count as planned only once they prove right."""
        capacity, decodes = self._capacity, step.sampled.copy()
        spare = min(drafts.MOST_TOKENS, capacity.rows, capacity.step_tokens) - len(decodes)
        for request in decodes if spare >= len(decodes) else ():
            if request.drafter is None:
                continue
            first, lease = request.planned, request.lease
            most = min(spare // len(decodes), request.limit - 1 - first)
            guesses = request.drafter.guess(request.tokens, first - len(request.tokens), most)
            for position, token in enumerate(guesses, first):
                if position == len(lease.pages) * capacity.page_size:
                    if self._pool.free <= len(self._running):
                        break
                    plan.page_writes.append(
                        (request.row, len(lease.pages), self._pool.extend(lease))
                    )
                step.drafted[request] = first
                step.guesses[len(step.sampled)] = position, token
                step.sampled.append(request)
                plan.token_writes.append((request.row, position, token))
                plan.sampled.append(len(plan.rows))
                plan.rows.append(request.row)
                plan.starts.append(position)
                plan.counts.append(1)

    def _decode_share(self) -> int:
        """How many decodes this step takes, so that they form one even batch for each stage."""
        due = len(self._decodable)
        if self._looks_ahead:
            return due
        batches = [step.decodes for step in self._in_flight if step.decodes]
        if len(batches) >= self._stages:
            return 0
        even = -(-(due + sum(batches)) // self._stages)
        return min(even, -(-due // (self._stages - len(batches))))

    def _grow(self, batch: list[Request], full: list[Request], plan: StepPlan) -> list[Request]:
        """Give a page to each request in `full`. Returns what is left of the batch."""
        # Pages that are about to come back are worth a step's wait; a preemption costs more.
        while self._pool.free < len(full) and not any(step.leaving for step in self._in_flight):
            self._preempt_youngest()
            full = [each for each in full if each.running]
        served, unserved = full[: self._pool.free], full[self._pool.free :]
        for request in served:
            index = len(request.lease.pages)
            plan.page_writes.append((request.row, index, self._pool.extend(request.lease)))
        self._decodable = [each for each in unserved + self._decodable if each.running]
        skipped = set(unserved)
        return [each for each in batch if each.running and each not in skipped]

    def _plan_prefills(self, step: Step, plan: StepPlan) -> None:
        budget = min(self._prefill_share(), self._capacity.step_tokens - step.decodes)
        pieces: list[tuple[Request, int]] = []
        while budget and (len(pieces) < len(self._prefilling) or self._admit(step, plan)):
            request = self._prefilling[len(pieces)]
            count = min(budget, len(request.tokens) - request.planned)
            pieces.append((request, count))
            budget -= count
        for request, count in sorted(pieces, key=lambda piece: piece[1] > 1):
            start = request.planned
            request.planned += count
            request.last_step = step.number
            step.prefill_tokens += count
            if request.planned == len(request.tokens):
                plan.sampled.append(len(plan.rows))
                step.sampled.append(request)
                self._prefilling.remove(request)
            if max(request.scored, start + 1) < min(request.planned + 1, request.prompt_length):
                plan.scored.append(len(plan.rows))
                step.scored.append(request)
            plan.rows.append(request.row)
            plan.starts.append(start)
            plan.counts.append(count)
            # Steps run in order, so any later one may read these pages.
            self._pool.publish(request.lease, request.tokens, request.planned)

    def _prefill_share(self) -> int:
        """How many prompt tokens this step takes, so that even one prompt fills every stage."""
        most = self._capacity.step_tokens
        if self._stages == 1:
            return most
        backlog = sum(step.prefill_tokens for step in self._in_flight)
        for request in chain(self._prefilling, self._waiting.values()):
            backlog += len(request.tokens) - (request.planned if request.running else 0)
            if backlog >= most * self._stages:
                break
        # Every step reads all the weights, which a very small chunk does not repay.
        return max(-(-backlog // self._stages), most // 8)

    def _admit(self, step: Step, plan: StepPlan) -> bool:
        request = next(iter(self._waiting.values()), None)
        if request is None or not self._free_rows or request.last_step >= self._retired:
            return False
        # A spare page for each running request, or admitting would soon mean preempting.
        reuse = request.sampling.prompt_logprobs is None
        lease = self._pool.lease(request.tokens, reuse=reuse, spare=len(self._running))
        if lease is None:
            return False
        row = request.row = self._free_rows.pop()
        request.lease = lease
        request.planned = lease.published * self._capacity.page_size
        request.running = True
        if request.planned and request.last_step < 0:
            step.cached_tokens[request.id] = min(request.planned, request.prompt_length)
        self._running[request.id] = self._waiting.pop(request.id)
        self._prefilling.append(request)
        tokens = request.tokens.copy()
        plan.admissions.append(Admission(row, tokens, request.prompt_length, request.sampling))
        plan.page_writes += [(row, index, page) for index, page in enumerate(lease.pages)]
        return True

    def _preempt_youngest(self) -> None:
        request = next(reversed(self._running.values()))
        self._stop_running(request)
        self._waiting[request.id] = request
        self._waiting.move_to_end(request.id, last=False)
        self._preemptions += 1

    def _end(self, request: Request) -> None:
        request.ended = True
        if request.running:
            self._stop_running(request)
        else:
            del self._waiting[request.id]

    def _stop_running(self, request: Request) -> None:
        request.running = False
        del self._running[request.id]
        if request in self._prefilling:
            self._prefilling.remove(request)
        if request.last_step < self._retired:
            self._release(request)
        else:
            self._in_flight[request.last_step - self._retired].leaving.append(request)

    def _release(self, request: Request) -> None:
        computed = min(request.planned, len(request.tokens))
        self._pool.publish(request.lease, request.tokens, computed)
        self._pool.release(request.lease)
        self._free_rows.append(request.row)
