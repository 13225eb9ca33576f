"""The router alone, with no ranks."""

import random
from collections import Counter

import pytest

from aserve.core.capacity import Capacity
from aserve.core.sampling import Sampling
from aserve.llm.prefixes import BlockChain
from aserve.llm.prepare import Job
from aserve.llm.router import Router

PAGE = 16


class Request:
    def __init__(self, prompt, salt=None):
        self.job = Job(prompt=prompt, sampling=Sampling(max_tokens=1, cache_salt=salt))
        self.tokens, self.group = [], None


class Traffic:
    def __init__(self, groups=4, rows=64, cache_tokens=1 << 20, seed=0):
        pages = cache_tokens // PAGE
        self.capacity = Capacity(
            rows=rows, step_tokens=512, max_model_len=cache_tokens, pages=pages, page_size=PAGE
        )
        self.router, self.groups = Router([self.capacity] * groups), range(groups)
        self.chance = random.Random(seed)

    def text(self, length):
        return self.chance.choices(range(50_000), k=length)

    def place(self, request, candidates=None):
        request.group = self.router.place(request, candidates or self.groups)
        return request

    def begin(self, prompt, salt=None):
        return self.place(Request(prompt, salt))

    def finish(self, request, reply=20):
        request.tokens += self.text(reply)
        self.router.release(request)
        return request.job.prompt + request.tokens

    def counts(self):
        return [len(group.routes) for group in self.router.groups]


@pytest.mark.parametrize("system", [0, 30, 2000])
def test_conversations_spread_over_the_groups_and_stay_there(system):
    traffic = Traffic()
    header = traffic.text(system)
    turns = [traffic.begin(header + traffic.text(300)) for _ in range(48)]
    assert max(traffic.counts()) - min(traffic.counts()) <= 2
    stayed = 0
    for _ in range(200):
        last = turns.pop(traffic.chance.randrange(len(turns)))
        turns.append(traffic.begin(traffic.finish(last, 100) + traffic.text(40)))
        stayed += turns[-1].group == last.group
    assert stayed >= 195


def test_a_short_question_is_followed_by_its_long_answer():
    traffic = Traffic()
    first = traffic.begin(traffic.text(5))
    assert traffic.begin(traffic.finish(first, 200) + traffic.text(5)).group == first.group


def test_an_idle_server_uses_every_cache_despite_a_shared_header():
    traffic = Traffic()
    header, used = traffic.text(32), Counter()
    for _ in range(20):
        traffic.finish(request := traffic.begin(header + traffic.text(500)))
        used[request.group] += 1
    assert sorted(used.values()) == [5] * 4


def test_a_few_choices_share_a_long_prompt_and_many_spread():
    traffic = Traffic()
    prompt = traffic.text(4000)
    assert len({traffic.begin(prompt).group for _ in range(4)}) == 1
    for _ in range(124):
        traffic.begin(prompt)
    assert max(traffic.counts()) - min(traffic.counts()) <= 2


def test_a_prefix_is_found_only_under_its_salt():
    traffic = Traffic(groups=2)
    prompt = traffic.text(400)
    traffic.finish(first := traffic.begin(prompt, "a"))
    traffic.finish(other := traffic.begin(prompt, "b"))
    assert other.group != first.group
    for salt, group in [("b", other.group), ("b", other.group), ("a", first.group)]:
        traffic.finish(again := traffic.begin(prompt, salt))
        assert again.group == group


def test_a_request_that_never_ran_leaves_no_prefix():
    traffic = Traffic(groups=2)
    traffic.finish(aborted := traffic.begin(traffic.text(400)), reply=0)
    assert traffic.begin(aborted.job.prompt).group != aborted.group


@pytest.mark.parametrize("limit", [{"rows": 2}, {"cache_tokens": 1024}], ids=str)
def test_a_full_group_is_passed_over_whatever_it_has_cached(limit):
    traffic = Traffic(groups=2, **limit)
    traffic.finish(first := traffic.begin(traffic.text(400)))
    traffic.place(Request(traffic.text(16)), [first.group])
    traffic.place(Request(traffic.text(500)), [first.group])
    assert traffic.begin(first.job.prompt + traffic.text(200)).group != first.group


def test_a_huge_prompt_has_few_blocks_however_it_arrives():
    tokens = list(range(1_000_000))
    whole, pieces = BlockChain(PAGE, None), BlockChain(PAGE, None)
    whole.extend(tokens)
    for start in range(0, len(tokens), 7777):
        pieces.extend(tokens[start : start + 7777])
    assert whole.blocks == pieces.blocks and len(whole.blocks) < 400
    assert len(tokens) * 31 / 32 < whole.end <= len(tokens) and whole.end % PAGE == 0


@pytest.mark.parametrize("seed", range(10))
def test_any_history_keeps_the_books_straight(seed):
    traffic = Traffic(groups=3, rows=4, cache_tokens=2048, seed=seed)
    chance, router = traffic.chance, traffic.router
    histories, held, moves = [[]], [], 0
    for _ in range(1000):
        serving = chance.sample(traffic.groups, chance.choice([1, 3, 3]))
        action = chance.random()
        if action < 0.48 or not held:
            prompt = chance.choice(histories)[:600] + traffic.text(chance.randrange(1, 200))
            held.append(traffic.place(Request(prompt, chance.choice([None, "a"])), serving))
            assert held[-1].group in serving
        elif action < 0.9:
            request = held.pop(chance.randrange(len(held)))
            histories.append(traffic.finish(request, chance.choice([0, 1, 50])))
        elif action < 0.98:
            chance.choice(held).tokens += traffic.text(20)
        else:  # a replica fails
            lost = [request for request in held if request.group == 0]
            for request in lost:
                router.release(request)
            router.reset(0, traffic.capacity)
            for request in lost:
                traffic.place(request, [1, 2])
        moved = set()
        while request := router.misplaced(serving):
            assert request not in moved
            moved.add(request)
            origin = request.group
            router.release(request)
            assert traffic.place(request, serving).group != origin
        moves += len(moved)
        assert traffic.counts() == [sum(r.group == g for r in held) for g in traffic.groups]
        for prefixes in (group.prefixes for group in router.groups):
            assert len(prefixes) * PAGE <= max(2048, prefixes.used_tokens)
    for request in held:
        traffic.finish(request)
    assert moves and all(g.load == g.prefixes.used_tokens == 0 for g in router.groups)
