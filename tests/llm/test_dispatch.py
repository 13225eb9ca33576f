"""Several groups and replicas, over scripted ranks."""

import random
from functools import partial

import pytest

from aserve.core.errors import EngineError, StartupError
from aserve.core.options import Options
from aserve.llm.engine import Engine
from tests.llm.harness import scripted_engine
from tests.llm.scripted import ScriptedRanks, until
from tests.text.folders import write_folder


@pytest.fixture
def start(tmp_path, monkeypatch):
    return partial(scripted_engine, tmp_path, monkeypatch)


def of_groups(harness, key):
    return [group[key] for group in harness.engine.status()["groups"]]


async def test_requests_and_aborts_name_their_group_within_its_replica(start):
    async with start(dp=4, ep=2) as harness:
        harness.ranks.paused = True
        replies = [harness.submit() for _ in range(8)]
        held = [each.requests.values() for each in harness.ranks.replicas.values()]
        assert [sorted(submit.group for submit in each) for each in held] == [[0, 0, 1, 1]] * 2
        for reply in replies[:4]:
            harness.engine.abort(reply)
        await until(lambda: of_groups(harness, "running") == [1] * 4)
        status = harness.engine.status()
        assert of_groups(harness, "replica") == [0, 0, 1, 1]
        assert (status["running"], status["cache_tokens"]) == (4, 4 * 4096 * 16)
        harness.ranks.paused = False
        await harness.settle()
        assert of_groups(harness, "generated_tokens") == [60] * 4


async def test_replies_move_without_waiting_for_the_replacement(start):
    async with start(dp=2) as harness:
        expected = [harness.submit(seed=seed) for seed in range(6)]
        await harness.settle()
        replies = [harness.submit(seed=seed) for seed in range(6)]
        await harness.progress(30)
        harness.ranks.may_start.clear()
        harness.ranks.replicas[0].kill()
        await harness.settle()
        assert [each.texts for each in replies] == [each.texts for each in expected]
        assert harness.engine.state == "ready"
        assert of_groups(harness, "state") == ["restarting", "ready"]


async def test_a_replica_that_returns_takes_its_share_of_the_queue(start):
    async with start(dp=2, max_num_seqs=2) as harness:
        harness.ranks.may_start.clear()
        harness.ranks.replicas[0].kill()
        await until(lambda: "restarting" in of_groups(harness, "state"))
        replies = [harness.submit(max_tokens=100) for _ in range(12)]
        harness.ranks.may_start.set()
        await harness.settle()
        assert all(len(reply.tokens) == 100 for reply in replies)
        assert min(of_groups(harness, "generated_tokens")) >= 400


@pytest.mark.parametrize("dp", [2, 4])
async def test_a_poisonous_request_reaches_two_replicas_and_fails_alone(start, dp):
    async with start(dp=dp, max_num_seqs=4) as harness:
        harness.ranks.poison = lambda submit: submit.sampling.seed == 13
        replies = [harness.submit(seed=seed) for seed in range(12, 12 + 2 * dp)]
        await harness.settle()
        assert "brought the ranks down" in str(replies.pop(1).error)
        assert all(len(reply.tokens) == 60 and not reply.error for reply in replies)
        await until(lambda: of_groups(harness, "state") == ["ready"] * dp)
        restarts = sorted(each.restarts for each in harness.engine.supervisors)
        assert restarts == [0] * (dp - 2) + [1, 3]


async def test_others_are_served_while_a_suspect_runs_alone(start):
    async with start(dp=2) as harness:
        harness.ranks.stuck = {13}
        suspect = harness.submit(max_tokens=900, seed=13)
        for restarts in (1, 2):
            harness.ranks.replicas[suspect.group].kill()
            await until(lambda: harness.engine.status()["restarts"] == restarts)  # noqa: B023
            await until(lambda: of_groups(harness, "state") == ["ready"] * 2)
        others = [harness.submit() for _ in range(4)]
        assert {each.group for each in others} == {1 - suspect.group}
        await until(lambda: all(each.ended for each in others))
        harness.ranks.stuck = set()
        await until(lambda: len(suspect.tokens) > 3)
        assert {harness.submit().group for _ in range(4)} == {0, 1}


async def test_a_replica_that_cannot_start_is_given_up_and_the_last_ends_the_engine(start, caplog):
    async with start(dp=2) as harness:
        harness.ranks.broken_replicas = {0, 1}
        harness.ranks.replicas[1].kill()
        await until(lambda: of_groups(harness, "state") == ["ready", "failed"])
        assert "Replica 1 is given up" in caplog.text and harness.engine.state == "ready"
        served = harness.submit()
        await harness.settle()
        lost = harness.submit()
        harness.ranks.replicas[0].kill()
        with pytest.raises(EngineError, match="no longer be served"):
            await harness.supervising
        assert len(served.tokens) == 60 and lost.error and harness.engine.state == "failed"


async def test_one_replica_that_cannot_load_ends_the_start(tmp_path, monkeypatch):
    ranks = ScriptedRanks().install(monkeypatch.setattr)
    ranks.broken_replicas = {1}
    engine = Engine(str(write_folder(tmp_path)), Options(dp=3))
    with pytest.raises(StartupError, match="refused to start"):
        await engine.start()
    await engine.close()
    assert ranks.replicas and all(each.closed for each in ranks.replicas.values())


@pytest.mark.parametrize("seed", range(4))
async def test_random_failures_and_aborts_change_no_reply(start, seed):
    chance = random.Random(seed)
    async with start(dp=6, ep=2, max_num_seqs=2) as harness:
        asked = [dict(seed=index, max_tokens=chance.randrange(5, 90)) for index in range(48)]
        expected = [harness.submit(**each) for each in asked]
        await harness.settle()
        replies = [harness.submit(**each) for each in asked]
        for _ in range(3):  # a fourth failure in a row could convict an innocent request
            for _ in range(4):
                harness.engine.abort(chance.choice(replies))
            harness.ranks.failing_starts = chance.choice([0, 0, 1])
            chance.choice(harness.ranks.replicas).kill()
            await harness.progress(chance.randrange(1, 300))
        await harness.settle()
        assert harness.engine.status()["restarts"]
        for reply, wanted in zip(replies, expected, strict=True):
            length = None if reply.finish_reason else len(reply.texts)
            assert reply.texts == wanted.texts[:length] and not reply.error
        assert not any(each.requests for each in harness.ranks.replicas.values() if not each.dead)
