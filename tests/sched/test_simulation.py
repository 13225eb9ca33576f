"""The scheduler against a model of the device, under seeded arrivals, aborts and tiny caches."""

import random
from collections import Counter, deque

import pytest

from aserve.core.errors import RequestError
from aserve.core.messages import Submit
from aserve.core.sampling import Sampling
from aserve.core.steps import Capacity, PromptScores, StepResult
from aserve.sched.scheduler import Scheduler

STOP = 2


def next_token(history, seed):
    """Mostly two tokens, so that shared prefixes are common."""
    draw = hash((*history, seed)) % 41
    return STOP if draw == 0 else draw % 2


def score(history):
    return float(hash(tuple(history)) % 1000)


def expected_reply(submit, window):
    tokens, sampling = list(submit.tokens), submit.sampling
    while len(tokens) < min(submit.prompt_length + sampling.max_tokens, window):
        tokens.append(next_token(tokens, sampling.seed))
        if tokens[-1] in sampling.stop_token_ids:
            return tokens[submit.prompt_length :], "stop"
    return tokens[submit.prompt_length :], "length"


class Device:
    """A cache slot holds its token's whole history, so any stale or foreign page shows."""

    def __init__(self, capacity, stages):
        self.capacity, self.stages = capacity, stages
        self.rows, self.pages, self.cache = {}, {}, {}

    def slot(self, row, position):
        index, offset = divmod(position, self.capacity.page_size)
        return self.pages[row][index], offset

    def run(self, plan):
        assert sum(plan.counts) <= self.capacity.step_tokens
        assert len(set(zip(plan.rows, plan.starts, strict=True))) == len(plan.rows)
        assert len(plan.rows) <= self.capacity.rows
        assert plan.counts == sorted(plan.counts, key=lambda count: count > 1)
        for admission in plan.admissions:
            assert 0 <= admission.row < self.capacity.rows
            self.rows[admission.row] = admission, dict(enumerate(admission.tokens))
            self.pages[admission.row] = {}
        for row, index, page in plan.page_writes:
            self.pages[row][index] = page
        for row, position, token in plan.token_writes:
            self.rows[row][1][position] = token
        result, samples = StepResult(number=plan.number), []
        for piece, row in enumerate(plan.rows):
            admission, tokens = self.rows[row]
            start, end = plan.starts[piece], plan.starts[piece] + plan.counts[piece]
            history = tuple(tokens[position] for position in range(end))
            for position in range(end):
                if position >= start:
                    self.cache[self.slot(row, position)] = history[: position + 1]
                assert self.cache[self.slot(row, position)] == history[: position + 1]
            if piece in plan.sampled:
                result.tokens.append(next_token(history, admission.sampling.seed))
                result.logprobs.append(0.0)
                if self.stages == 1:
                    samples.append((tokens, end, result.tokens[-1]))
            if piece in plan.scored:
                scored = range(start + 1, min(end + 1, admission.prompt_length))
                scores = [score(history[:position]) for position in scored]
                result.prompt_scores.append(PromptScores(start + 1, scores, [[]] * len(scores)))
        for tokens, position, token in samples:
            tokens[position] = token
        return result


def check_pages(scheduler, capacity):
    leaving = [request for step in scheduler._in_flight for request in step.leaving]
    holders = [*scheduler._running.values(), *leaving]
    held = Counter(page for request in holders for page in request.lease.pages)
    pool = scheduler._pool
    assert [held[page] for page in range(capacity.pages)] == pool._holders
    assert sorted([*held, *pool._blank, *pool._idle]) == list(range(capacity.pages))
    rows = [*scheduler._free_rows, *(request.row for request in holders)]
    assert sorted(rows) == list(range(capacity.rows))


def random_submit(rng, number, window):
    prompt = [rng.choice([0, 0, 0, 1]) for _ in range(rng.randint(1, window - 1))]
    sampling = Sampling(
        max_tokens=rng.randint(1, window),
        seed=rng.randrange(3),
        stop_token_ids=rng.choice([(), (STOP,)]),
        prompt_logprobs=rng.choice([None, None, None, 0]),
    )
    return Submit(number, prompt[: rng.choice([3, window])], 0, sampling)


def simulate(seed, stages, speculates):
    rng = random.Random(seed)
    page_size, pages = rng.choice([1, 2, 4]), rng.randint(3, 40 if speculates else 16)
    load = rng.choice([0.02, 0.2]) if speculates else 0.2  # a full queue leaves no room to guess
    capacity = Capacity(
        rows=rng.randint(1, 8),
        step_tokens=rng.choice([1, 3, 8, 64]),
        max_model_len=pages * page_size,
        pages=pages,
        page_size=page_size,
    )
    scheduler = Scheduler(capacity, stages, speculates=speculates)
    device, results, right_guesses = Device(capacity, stages), deque(), 0
    wanted, replies, scores, reasons, aborted = {}, {}, {}, {}, set()
    open_ids, since_oldest_ended, hits = [], 0, 0
    while len(wanted) < 30 or not scheduler.idle:
        if len(wanted) < 30 and rng.random() < load:
            submit = random_submit(rng, len(wanted), capacity.max_model_len)
            submit.prompt_length = len(submit.tokens)
            wanted[submit.id] = list(submit.tokens), expected_reply(submit, pages * page_size)
            replies[submit.id] = []
            if submit.sampling.prompt_logprobs is not None:
                scores[submit.id] = []
            open_ids.append(submit.id)
            scheduler.submit(submit)
        if wanted and rng.random() < 0.03:
            victim = rng.choice(list(wanted))
            aborted.add(victim)
            scheduler.abort(victim)
        while plan := scheduler.plan():
            results.append(device.run(plan))
        assert results or scheduler.idle, "requests wait, and nothing runs"
        assert len(results) <= stages + 1
        if results and rng.random() < 0.8:
            output = scheduler.retire(results.popleft())
            assert not (aborted | set(reasons)) & set(output.ids)
            for request, token in zip(output.ids, output.tokens, strict=True):
                replies[request].append(token)
            for request, part in output.prompt_scores.items():
                assert part.start == len(scores[request]) + 1
                scores[request] += part.logprobs
            reasons |= output.finished
            right_guesses += len(output.ids) - len(set(output.ids))
            hits += len(output.cached_tokens)
            since_oldest_ended += 1
        while open_ids and (open_ids[0] in reasons or open_ids[0] in aborted):
            open_ids.pop(0)
            since_oldest_ended = 0
        # Nobody starves: the oldest gets at least its turn among the rows and the steps in flight.
        assert since_oldest_ended <= 2 * capacity.max_model_len * (capacity.rows + stages + 1)
        check_pages(scheduler, capacity)
    assert scheduler.counters().free_pages == pages
    for request, (prompt, (reply, reason)) in wanted.items():
        if request in aborted and request not in reasons:
            assert replies[request] == reply[: len(replies[request])]
            continue
        assert (replies[request], reasons[request]) == (reply, reason)
        if request in scores:
            assert scores[request] == [score(prompt[:end]) for end in range(1, len(prompt))]
    return scheduler.counters().preemptions, hits, right_guesses


@pytest.mark.parametrize("speculates", [False, True])
@pytest.mark.parametrize("stages", [1, 2, 3, 4])
def test_every_reply_is_right_and_every_page_returns(stages, speculates):
    runs = [simulate(seed, stages, speculates) for seed in range(40 if speculates else 100)]
    preemptions, hits, right_guesses = map(sum, zip(*runs, strict=True))
    assert preemptions > 100 and hits > 100
    assert right_guesses > 50 if speculates else right_guesses == 0


ROOMY = Capacity(rows=64, step_tokens=512, max_model_len=4096, pages=4096, page_size=16)


def plans_in_flight(scheduler):
    return list(iter(scheduler.plan, None))


def test_one_long_prompt_occupies_every_stage():
    scheduler = Scheduler(ROOMY, stages=4)
    scheduler.submit(Submit(0, [0] * 1000, 1000, Sampling(max_tokens=1)))
    assert [plan.counts for plan in plans_in_flight(scheduler)] == [[250]] * 4


@pytest.mark.parametrize("requests", [4, 7, 32])
def test_decodes_settle_into_one_even_batch_a_stage(requests):
    scheduler, device, flying = Scheduler(ROOMY, stages=4), Device(ROOMY, 4), deque()
    for number in range(requests):
        scheduler.submit(Submit(number, [0, 1], 2, Sampling(max_tokens=100)))
    for _ in range(40):
        flying.extend(plans_in_flight(scheduler))
        sizes = [len(plan.rows) for plan in flying]
        scheduler.retire(device.run(flying.popleft()))
    assert len(sizes) == 4 and sum(sizes) == requests
    assert max(sizes) == -(-requests // 4)


def test_one_stage_plans_the_next_decode_before_the_last_returns():
    scheduler = Scheduler(ROOMY)
    scheduler.submit(Submit(0, [0, 1, 0], 3, Sampling(max_tokens=5)))
    assert [(plan.starts, plan.counts) for plan in plans_in_flight(scheduler)] == [
        ([0], [3]),
        ([3], [1]),
    ]


def test_a_void_token_fails_its_request_alone():
    scheduler = Scheduler(ROOMY)
    for number in range(2):
        scheduler.submit(Submit(number, [number], 1, Sampling(max_tokens=1)))
    scheduler.plan()
    result = StepResult(number=0, tokens=[5, 6], logprobs=[0.0, 0.0], failures={0: "no match"})
    output = scheduler.retire(result)
    assert (output.failed, output.ids, output.tokens) == ({0: "no match"}, [1], [6])
    assert output.counters.free_pages == ROOMY.pages


@pytest.mark.parametrize("length", [0, 4096])
def test_a_request_that_could_never_run_is_refused(length):
    with pytest.raises(RequestError):
        Scheduler(ROOMY).submit(Submit(0, [0] * length, length, Sampling(max_tokens=5)))
