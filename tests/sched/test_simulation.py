"""The scheduler against a model of the device, under seeded arrivals, aborts and tiny caches."""

import random
from collections import Counter, deque

import pytest
from msgspec.structs import replace

from aserve.core.capacity import Capacity, DrafterSpec
from aserve.core.errors import RequestError
from aserve.core.messages import Submit
from aserve.core.sampling import Sampling
from aserve.core.steps import PromptScores, StepResult
from aserve.sched.kv_cache import KVCacheManager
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
    """A cache slot holds its group and its token's history, so a stale or foreign page shows.

    With `rng` it proposes drafts, of which some are wrong, and defers some samples that need masks.
    """

    def __init__(self, capacity, stages, rng=None):
        self.capacity, self.stages, self.rng = capacity, stages, rng
        self.rows, self.pages, self.lengths, self.cache = {}, {}, {}, {}
        self.rejected = 0
        self.states = {}  # by slot: the tokens that a recurrent state has absorbed

    def slot(self, row, group, position):
        index, offset = divmod(position, self.capacity.page_size)
        return self.pages[row][group, index], offset

    def apply(self, plan):
        for admission in plan.admissions:
            assert 0 <= admission.row < self.capacity.rows
            self.rows[admission.row] = admission, dict(enumerate(admission.tokens))
            self.pages[admission.row] = {}
        for row, group, index, page in plan.page_writes:
            self.pages[row][group, index] = page
        for row, position, token in plan.token_writes:
            self.rows[row][1][position] = token
        self.lengths.update(plan.length_writes)
        for row, slot, length in plan.state_restores:
            self.states[row] = self.states[slot] if slot else ()
            assert len(self.states[row]) == length

    def absorb(self, row, start, history):
        absorbed, size = len(self.states[row]), self.capacity.page_size
        assert self.states[row] == history[:absorbed]
        assert start - self.capacity.rollback <= absorbed <= start + 1
        for page in range(absorbed // size, len(history) // size):
            if slot := self.pages[row][len(self.capacity.windows), page]:
                assert slot > self.capacity.rows
                self.states[slot] = history[: (page + 1) * size]
        self.states[row] = history

    def forward(self, plan):
        """Each piece's history. As in a layer, the whole step is written before any is read."""
        pieces = []
        for row, bound, count in zip(plan.rows, plan.starts, plan.counts, strict=True):
            start, tokens = self.lengths[row], self.rows[row][1]
            assert start <= bound and (start == bound or count == 1 or plan.drafts)
            pieces.append((row, start, tuple(tokens.get(at, 0) for at in range(start + count))))
        for group in range(len(self.capacity.windows)):
            for row, start, history in pieces:
                for at in range(start, len(history)):
                    self.cache[self.slot(row, group, at)] = group, history[: at + 1]
        for group, window in enumerate(self.capacity.windows):
            for row, start, history in pieces:
                for at in range(max(start + 1 - window, 0) if window else 0, len(history)):
                    assert self.cache[self.slot(row, group, at)] == (group, history[: at + 1])
        for row, start, history in pieces if self.capacity.snapshots is not None else ():
            self.absorb(row, start, history[: start + 1] if plan.drafts else history)
        return pieces

    def sample(self, row, history, drafts, proposals):
        """The tokens that the piece yields, and the next drafts."""
        (admission, tokens), rng = self.rows[row], self.rng
        seed, known = admission.sampling.seed, list(history[: len(history) - drafts])
        first = len(known)
        if not (rng and admission.sampling.masked and rng.random() < 0.3):
            known.append(next_token(known, seed))
            while len(known) <= len(history) and known[-1] == history[len(known) - 1]:
                known.append(next_token(known, seed))
            self.rejected += len(history) + 1 - len(known)
        ahead = list(known)
        for _ in range(proposals if self.capacity.drafter else rng.randrange(6) if rng else 0):
            ahead.append(next_token(ahead, seed) if rng.random() < 0.7 else 1)
        if self.stages == 1:  # the first stage of a pipeline learns all this from the next plan
            tokens.update(enumerate(ahead))
            self.lengths[row] = len(known) - 1
        return known[first:], ahead[len(known) :]

    def look_ahead(self, plan, sample, row, length):
        """A drafter writes to all the room that it is given, so no other request's may be in it."""
        limit = plan.draft_limits[sample] if plan.proposals else 0
        for group in range(len(self.capacity.windows)):
            for at in range(length, limit):
                self.cache[self.slot(row, group, at)] = "a draft"
        return plan.proposals if limit else 0

    def run(self, plan):
        assert sum(plan.counts) <= self.capacity.step_tokens
        assert len(set(plan.rows)) == len(plan.rows) <= self.capacity.rows
        if plan.drafts:
            assert (
                sum(plan.counts) == len(plan.sampled) + plan.drafts <= self.capacity.verify_tokens
            )
        else:
            assert plan.counts == sorted(plan.counts, key=lambda count: count > 1)
        self.apply(plan)
        result = StepResult(number=plan.number)
        for piece, (row, start, history) in enumerate(self.forward(plan)):
            if piece in plan.sampled:
                drafts = plan.counts[piece] - 1 if plan.drafts else 0
                proposals = self.look_ahead(plan, len(result.yields), row, len(history))
                tokens, proposed = self.sample(row, history, drafts, proposals)
                result.drafts[len(result.yields)] = proposed
                result.tokens += tokens
                result.logprobs += [0.0] * len(tokens)
                result.yields.append(len(tokens))
            if piece in plan.scored:
                scored = range(start + 1, min(len(history) + 1, self.rows[row][0].prompt_length))
                scores = [score(history[:position]) for position in scored]
                result.prompt_scores.append(PromptScores(start + 1, scores, [[]] * len(scores)))
        if not plan.drafts and all(result.yields):
            result.yields = []
        return result


def check_pages(scheduler, capacity):
    leaving = [request for step in scheduler._in_flight for request in step.leaving]
    holders, cache = [*scheduler._running.values(), *leaving], scheduler._cache
    paged = cache._groups[: len(capacity.windows)]
    tables = [group._tables[request.row] for request in holders for group in paged]
    held = Counter(page for table in tables for page in table.pages)
    pool = cache._pool
    assert [held[page] for page in range(capacity.pages)] == pool._holders
    for group in paged:
        own = {page for request in holders for page in group._tables[request.row].pages}
        capped = capacity.asked_tokens and not group.frees_early
        most = capacity.pages_of(capacity.asked_tokens) if capped else capacity.pages
        assert group.quota == most - len(own) >= 0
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
        grammar=rng.choice([None, None, None, "any"]),
    )
    return Submit(number, prompt[: rng.choice([3, window])], 0, sampling)


def simulate(seed, stages, speculates, windowed, recurrent=False, drafter=None):
    rng = random.Random(seed)
    page_size, pages = rng.choice([1, 2, 4]), rng.randint(3, 40 if speculates else 16)
    load = rng.choice([0.02, 0.2]) if speculates else 0.2  # a full queue leaves no room for drafts
    capacity = Capacity(
        rows=rng.randint(1, 8),
        step_tokens=rng.choice([1, 3, 8, 64]),
        mixed_step_tokens=4 if seed % 3 == 0 else None,
        max_model_len=pages * page_size,
        pages=pages,
        page_size=page_size,
        windows=rng.choice([(None, 3), (5,), (1, 4, None), (2, 7)]) if windowed else (None,),
    )
    capacity = replace(capacity, pages=capacity.pages_for(capacity.max_model_len, 1))
    if windowed and seed % 2:  # as `kv_cache_tokens` sizes it
        asked = capacity.max_model_len
        capacity = replace(capacity, asked_tokens=asked, pages=capacity.pages_for(asked, 2))
    if recurrent:
        capacity = replace(capacity, snapshots=rng.choice([0, 1, 5, 40]), rollback=2 * speculates)
    if drafter:
        capacity = replace(capacity, drafter=drafter, rows=2 * capacity.rows)
    scheduler = Scheduler(capacity, stages)
    device, results, accepted = Device(capacity, stages, rng if speculates else None), deque(), 0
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
            accepted += len(output.ids) - len(set(output.ids))
            hits += len(output.cached_tokens)
            since_oldest_ended += 1
        while open_ids and (open_ids[0] in reasons or open_ids[0] in aborted):
            open_ids.pop(0)
            since_oldest_ended = 0
        # Nobody starves: the oldest gets at least its turn among the rows and the steps in flight.
        assert since_oldest_ended <= 2 * capacity.max_model_len * (capacity.rows + stages + 1)
        check_pages(scheduler, capacity)
    assert scheduler.counters().free_pages == capacity.pages
    assert not recurrent or scheduler._cache._groups[-1]._snapshots.free == capacity.snapshots
    for request, (prompt, (reply, reason)) in wanted.items():
        if request in aborted and request not in reasons:
            assert replies[request] == reply[: len(replies[request])]
            continue
        assert (replies[request], reasons[request]) == (reply, reason)
        if request in scores:
            assert scores[request] == [score(prompt[:end]) for end in range(1, len(prompt))]
    return scheduler.counters().preemptions, hits, accepted, device.rejected


@pytest.mark.parametrize("windowed", [False, True])
@pytest.mark.parametrize("speculates", [False, True])
@pytest.mark.parametrize("stages", [1, 2, 3, 4])
def test_every_reply_is_right_and_every_page_returns(stages, speculates, windowed):
    seeds = range(40 if speculates or windowed else 100)
    runs = [simulate(seed, stages, speculates, windowed) for seed in seeds]
    preemptions, hits, accepted, rejected = map(sum, zip(*runs, strict=True))
    assert preemptions > (20 if windowed else 100) and hits > 100
    assert min(accepted, rejected) > 50 if speculates else accepted == rejected == 0


@pytest.mark.parametrize(("stages", "speculates"), [(1, False), (1, True), (3, True)])
def test_recurrent_states_resume_from_the_right_snapshots(stages, speculates):
    runs = [simulate(seed, stages, speculates, seed % 3 == 0, recurrent=True) for seed in range(40)]
    preemptions, hits, accepted, rejected = map(sum, zip(*runs, strict=True))
    assert preemptions > 20 and hits > 50 and (min(accepted, rejected) > 50) == speculates


@pytest.mark.parametrize(("stages", "block"), [(1, 0), (1, 5), (3, 0)])
def test_a_drafter_looks_ahead_only_in_its_own_pages(stages, block):
    drafter = DrafterSpec(block, pass_cost=0.05, token_cost=0.01)
    runs = [simulate(seed, stages, True, seed % 2, seed % 3 == 0, drafter) for seed in range(40)]
    preemptions, hits, accepted, rejected = map(sum, zip(*runs, strict=True))
    assert preemptions > 20 and hits > 50 and min(accepted, rejected) > 50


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


def run_to_the_end(scheduler, device):
    plans, outputs = [], []
    while not scheduler.idle:
        flying = plans_in_flight(scheduler)
        plans += flying
        outputs += [scheduler.retire(device.run(plan)) for plan in flying]
    return plans, outputs


@pytest.mark.parametrize("windows", [(None,), (None, 64)])
@pytest.mark.parametrize(("salts", "computed"), [("aaaa", 1024), ("abab", 2016)])
def test_equal_prompts_in_one_step_are_computed_once_for_each_salt(windows, salts, computed):
    capacity = replace(ROOMY, step_tokens=4096, windows=windows)
    scheduler = Scheduler(capacity)
    for number, salt in enumerate(salts):
        scheduler.submit(Submit(number, [1] * 1000, 1000, Sampling(max_tokens=1, cache_salt=salt)))
    (plan,), _ = run_to_the_end(scheduler, Device(capacity, 1))
    assert len(plan.admissions) == 4 and sum(plan.counts) == computed


def test_a_waiting_request_is_not_matched_again_at_every_step(monkeypatch):
    capacity = replace(ROOMY, pages=80)
    scheduler, matches, match = Scheduler(capacity), Counter(), KVCacheManager._match

    def counted(cache, request):
        matches[request.id] += 1
        return match(cache, request)

    monkeypatch.setattr(KVCacheManager, "_match", counted)
    scheduler.submit(Submit(0, [0] * 600, 600, Sampling(max_tokens=100)))
    scheduler.submit(Submit(1, [0] * 320 + [1] * 700, 1020, Sampling(max_tokens=1)))
    plans, _ = run_to_the_end(scheduler, Device(capacity, 1))
    assert len(plans) > 100 and matches[1] == 2  # when it came, and when the other had left


def test_a_long_reply_does_not_evict_the_windows_of_its_prompt():
    capacity = replace(ROOMY, max_model_len=640, pages=56, windows=(None, 20))
    scheduler, device = Scheduler(capacity), Device(capacity, 1)
    for number, reply in enumerate([500, 1]):
        scheduler.submit(Submit(number, [1] * 96 + [number], 97, Sampling(max_tokens=reply)))
        _, outputs = run_to_the_end(scheduler, device)
    assert outputs[0].cached_tokens == {1: 96}


@pytest.mark.parametrize("windows", [(None,), (None, 64), (64,)])
def test_free_tokens_fall_in_step_with_free_pages(windows):
    capacity = replace(ROOMY, windows=windows)
    free = [capacity.free_tokens(pages) for pages in (4096, 2048, 0)]
    assert free == [capacity.cache_tokens, capacity.cache_tokens // 2, 0]


def cached_tokens(scheduler, device, prompt):
    scheduler.submit(Submit(0, prompt, len(prompt), Sampling(max_tokens=1)))
    _, outputs = run_to_the_end(scheduler, device)
    return sum(output.cached_tokens.get(0, 0) for output in outputs)


def test_a_long_prompt_evicts_no_window_from_which_others_resume():
    capacity = replace(ROOMY, step_tokens=32, pages=24, windows=(20,))
    machine = Scheduler(capacity), Device(capacity, 1)
    system = [1] * 160
    prompts = [system + [2] * 500, system + [3] * 500, [4] * 900, [*system, 5], system + [2] * 600]
    assert [cached_tokens(*machine, prompt) for prompt in prompts] == [0, 0, 0, 160, 656]
