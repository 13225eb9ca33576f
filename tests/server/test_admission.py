"""The caps count choices and logprobs, and an idle server takes any request within the limits."""

import asyncio

import pytest

from aserve.server import admission
from tests.llm.scripted import until
from tests.server.test_completions import events
from tests.server.test_service import post


async def held(server, body):
    """A request that stays open while the ranks are paused."""
    server.ranks.paused, before = True, len(server.engine.open)
    task = asyncio.create_task(post(server, {"prompt": "a", "max_tokens": 2} | body))
    await until(lambda: len(server.engine.open) > before or task.done())
    assert not task.done()
    return task


async def statuses(server, *tasks):
    server.ranks.paused = False
    return [response.status for response in await asyncio.gather(*tasks)]


async def test_choices_count_against_the_cap(start):
    server = await start(capacity=8)
    first = await held(server, {"prompt": ["a", "b"], "n": 3})
    refused = await post(server, {"prompt": "a", "n": 3})
    assert (refused.status, refused.headers["Retry-After"]) == (429, "1")
    second = await held(server, {"n": 2})
    assert (await post(server, {"prompt": "a"})).status == 429
    assert await statuses(server, first, second) == [200, 200]


async def test_of_many_requests_past_the_cap_one_is_admitted(start):
    server = await start(capacity=100)
    server.ranks.paused = True
    body = {"prompt": ["a"] * 8, "n": 128, "stop": ["zz"], "max_tokens": 1}
    posts = [asyncio.create_task(post(server, body)) for _ in range(30)]
    await until(
        lambda: sum(each.done() for each in posts) == 29 and len(server.engine.open) == 1024
    )
    assert sorted(await statuses(server, *posts)) == [200] + [429] * 29


async def test_a_client_that_leaves_gives_its_room_back(start, monkeypatch):
    monkeypatch.setattr(admission, "_SUBMITTED_TOKENS", 2)  # so that some choices still wait
    server = await start(capacity=8)
    (await held(server, {"n": 8, "logprobs": 1})).cancel()
    await until(lambda: not server.engine.open)
    tasks = [await held(server, {"n": 4}) for _ in range(2)]
    assert await statuses(server, *tasks) == [200, 200]


async def test_logprobs_count_against_a_cap_of_their_own(server, monkeypatch):
    monkeypatch.setattr(admission, "MAX_LOGPROBS", 100)
    large = {"prompt": "a" * 50, "echo": True, "logprobs": 2}
    first = await held(server, large)
    assert (await post(server, large)).status == 429
    plain = await held(server, {})
    assert await statuses(server, first, plain) == [200, 200]
    assert (await post(server, large)).status == 200


@pytest.mark.parametrize("stream", [False, True])
async def test_long_prompts_reach_the_ranks_a_few_choices_at_a_time(server, monkeypatch, stream):
    monkeypatch.setattr(admission, "_SUBMITTED_TOKENS", 300)
    most = []
    server.ranks.poison = lambda submit: most.append(len(server.ranks.current.requests))
    body = {"prompt": "a" * 100, "n": 20, "max_tokens": 3, "stream": stream}
    text = await (await post(server, body)).text()
    assert (max(most), len(server.ranks.submits), text.count('"finish_reason":"')) == (3, 20, 20)


async def test_a_prompt_is_scored_once_for_all_its_choices(server):
    body = dict(prompt=["a" * 900, "b" * 900], n=30, echo=True, logprobs=1, max_tokens=0)
    response = await post(server, body)
    assert "Content-Length" not in response.headers  # it was written in pieces
    scoring = [submit.sampling.prompt_logprobs is not None for submit in server.ranks.submits]
    assert scoring == ([True] + [False] * 29) * 2
    whole = (await response.json())["choices"]
    for choice in whole:
        letter = "ab"[choice["index"] // 30]
        assert choice["logprobs"]["top_logprobs"] == [None] + [{"!": -0.5, letter: -2.0}] * 899
    streamed = [chunk["choices"][0] for chunk in await events(server, "/v1/completions", **body)]
    assert sorted(streamed, key=lambda choice: choice["index"]) == whole and len(whole) == 60


async def test_a_choice_that_runs_first_waits_for_its_prompts_scores(server):
    server.ranks.paused = True
    body = dict(prompt="abc", n=2, echo=True, logprobs=0, max_tokens=1)
    streaming = asyncio.create_task(events(server, "/v1/completions", **body))
    await until(lambda: len(server.ranks.current.requests) == 2)
    requests = server.ranks.current.requests
    scorer = requests.pop(min(requests))  # as if it had been preempted
    server.ranks.paused = False
    await until(lambda: not requests)
    await asyncio.sleep(0.02)
    requests[scorer.id] = scorer
    scores = [chunk["choices"][0]["logprobs"]["token_logprobs"] for chunk in await streaming]
    assert scores == [[None, -2.0, -2.0, -1.0]] * 2


@pytest.mark.filterwarnings("ignore:Sending a large body")
async def test_large_bodies_within_the_limits_are_served(server):
    unknown = {f"key{n}": n for n in range(100_000)}
    body = unknown | {"prompt": [[70] * 1000] * 100, "max_tokens": 1}
    assert (await (await post(server, body)).json())["usage"]["prompt_tokens"] == 100_000
    for prompt, words in [([70] * 100_000, "100000 tokens"), ([70] * 100_000 + [""], "integer")]:
        assert words in await (await post(server, {"prompt": prompt})).text()
