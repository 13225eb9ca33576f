import random

import pytest

from aserve.core.messages import Counters, Output
from tests.llm import scripted
from tests.llm.harness import scripted_engine
from tests.llm.scripted import until


@pytest.fixture
async def harness(tmp_path, monkeypatch):
    async with scripted_engine(tmp_path, monkeypatch, max_num_seqs=4) as harness:
        yield harness


@pytest.mark.parametrize("seed", range(3))
async def test_failures_repeat_nothing_and_lose_nothing(harness, seed):
    chance = random.Random(seed)
    expected = [harness.submit(seed=index, prompt_logprobs=1) for index in range(16)]
    await harness.settle()
    replies = [harness.submit(seed=index, prompt_logprobs=1) for index in range(16)]
    while not replies[-1].ended:
        await harness.progress(chance.randrange(12, 60))
        harness.ranks.failing_starts = chance.choice([0, 0, 2])
        harness.ranks.current.kill()
    await harness.settle()
    assert harness.engine.status()["restarts"] > 8
    for reply, wanted in zip(replies, expected, strict=True):
        assert (reply.texts, reply.prompt_logprobs) == (wanted.texts, wanted.prompt_logprobs)


@pytest.mark.parametrize("harmless_tokens", [0, 10])
async def test_a_poisonous_request_fails_alone(harness, harmless_tokens):
    harness.ranks.poison = lambda s: s.sampling.seed == 13 and len(s.tokens) >= 3 + harmless_tokens
    replies = [harness.submit(seed=seed) for seed in range(10, 20)]
    await harness.settle()
    assert "brought the ranks down" in str(replies.pop(3).error)
    assert all(len(reply.tokens) == 60 and not reply.error for reply in replies)


async def test_a_request_that_only_fails_in_decoding_is_caught(harness):
    steps = {}

    def poison(submit):
        steps[submit.id] = steps.get(submit.id, 0) + 1
        return submit.sampling.seed == 13 and steps[submit.id] > 1

    harness.ranks.poison = poison
    innocent, guilty = harness.submit(seed=1), harness.submit(seed=13)
    await harness.settle()
    assert guilty.error and not innocent.error
    assert harness.engine.status()["restarts"] == 4


async def test_retries_of_a_poisonous_request_do_not_end_the_engine(harness):
    harness.ranks.poison = lambda submit: submit.sampling.seed == 13
    for _ in range(4):
        reply = harness.submit(seed=13)
        await until(lambda: reply.ended)  # noqa: B023
        assert "brought the ranks down" in str(reply.error)
    await harness.settle()
    assert harness.engine.state == "ready"


async def test_aborting_the_request_on_trial_lets_the_rest_go_on(harness):
    harness.ranks.paused = True
    first, second = harness.submit(), harness.submit()
    for restarts in (1, 2):
        harness.ranks.current.kill()
        await until(lambda: harness.engine.status()["restarts"] == restarts)  # noqa: B023
        await until(lambda: harness.engine.state == "ready")
    assert list(harness.ranks.current.requests) == [first.id]
    harness.engine.abort(first)
    harness.ranks.paused = False
    await harness.settle()
    assert len(second.tokens) == 60


async def test_ranks_that_fail_on_everything_are_given_up(harness):
    harness.ranks.poison = lambda submit: True
    replies = [harness.submit() for _ in range(6)]
    await harness.settle()
    assert harness.engine.state == "failed"
    assert all(reply.error for reply in replies)
    assert "no progress" in str(harness.submit().error)


@pytest.mark.parametrize(("error", "said"), [("NaN logits.", "NaN logits."), (None, "no token in")])
async def test_a_probe_that_fails_or_gets_no_answer_ends_the_recovery(
    tmp_path, monkeypatch, error, said
):
    def send(deployment, submit):
        if error:
            deployment._on_output(Output(counters=Counters(), failed={submit.id: error}))

    async with scripted_engine(
        tmp_path, monkeypatch, stall_timeout=60 if error else 0.01
    ) as harness:
        monkeypatch.setattr(scripted._Deployment, "send", send)
        harness.ranks.current.kill()
        await until(lambda: harness.engine.state == "failed")
        assert said in str(harness.submit().error)


async def test_a_launchers_ranks_are_not_restarted(harness):
    harness.ranks.current.restartable = False
    reply = harness.submit()
    harness.ranks.current.kill()
    await harness.settle()
    assert "launcher" in str(reply.error) and harness.engine.status()["restarts"] == 0
