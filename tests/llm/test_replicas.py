"""Two replicas of real ranks."""

import json
import random
import time

import psutil
import pytest

from aserve import LLM, StartupError, Workers
from aserve.core.launchers import RANKS_VARIABLE

CPU = dict(device="cpu", dtype="float32", kv_cache_tokens=4096)
KINDS = [
    dict(temperature=0),
    dict(seed=1),
    dict(seed=2, top_k=20),
    dict(seed=3, response_format={"type": "regex", "regex": "([a-z]{3},){100}"}),
]


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    return tmp_path_factory.mktemp("replicas") / "trace.json"


@pytest.fixture(scope="module")
def pool():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")  # spinning threads would starve the other replica
        with Workers(2) as pool:
            yield pool


@pytest.fixture(scope="module")
def expected(checkpoint, pool):
    with LLM(checkpoint(), workers=pool, **CPU) as llm:
        return [stream.result().token_ids for stream in submit(llm)]


@pytest.fixture(scope="module")
def llm(checkpoint, pool, trace, expected):
    """On a pool that was one MPI world, and has to divide itself."""
    with LLM(checkpoint(), dp=2, workers=pool, trace=str(trace), **CPU) as llm:
        yield llm


def submit(llm):
    return [llm.generate("Hi", max_tokens=100, ignore_eos=True, **kind) for kind in KINDS]


def of_groups(llm, key):
    return [group[key] for group in llm.status()["groups"]]


def wait_until(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_both_replicas_give_the_replies_of_one_rank(llm, expected):
    assert [stream.result().token_ids for stream in submit(llm)] == expected
    status = llm.status()
    assert [(rank["rank"], rank["group"]) for rank in status["ranks"]] == [(0, 0), (1, 1)]
    # The last request waits for its grammar, and others may end meanwhile.
    assert sorted(of_groups(llm, "generated_tokens")) in ([200, 200], [100, 300])
    assert (status["cache_tokens"], status["generated_tokens"]) == (8192, 400)


def test_each_turn_of_a_conversation_finds_its_history_cached(llm):
    chance = random.Random(0)
    histories = [chance.choices(range(3, 250), k=200) for _ in range(5)]
    for turn in range(3):
        chance.shuffle(histories)
        streams = [llm.generate(each, max_tokens=8, ignore_eos=True) for each in histories]
        for history, reply in zip(histories, (each.result() for each in streams), strict=True):
            assert (reply.usage.cached_tokens >= len(history) - 48) == (turn > 0)
            history += reply.token_ids + chance.choices(range(3, 250), k=20)


def test_a_killed_rank_changes_no_reply_and_the_other_replica_goes_on(llm, expected, caplog):
    victim, survivor = (rank["pid"] for rank in llm.status()["ranks"])
    streams = submit(llm)
    wait_until(lambda: of_groups(llm, "running") == [2, 2])
    psutil.Process(victim).kill()
    wait_until(lambda: of_groups(llm, "running") == [0, 4])
    assert (llm.status()["state"], of_groups(llm, "state")) == ("ready", ["restarting", "ready"])
    assert [stream.result().token_ids for stream in streams] == expected
    wait_until(lambda: of_groups(llm, "state") == ["ready", "ready"])
    before = of_groups(llm, "generated_tokens")
    assert [stream.result().token_ids for stream in submit(llm)] == expected
    assert of_groups(llm, "generated_tokens") == [count + 200 for count in before]
    assert (llm.status()["restarts"], llm.status()["ranks"][1]["pid"]) == (1, survivor)
    assert "Replica 0: The ranks have ended" in caplog.text


def test_one_trace_holds_every_replica_and_goes_on_after_a_restart(llm, trace):
    for stream in [llm.generate("Hi", max_tokens=2) for _ in range(2)]:
        stream.result()
    restarts = llm.status()["restarts"]
    llm.close()
    events = json.loads(trace.read_text())
    firsts = [e["pid"] for e in events if e["name"] == "compute" and e["args"]["step"] == 0]
    assert sorted(firsts) == [0] * (1 + restarts) + [1]


def test_a_divided_pool_stays_warm_and_counts_its_ranks(llm, checkpoint, pool):
    pids = [rank["pid"] for rank in llm.status()["ranks"]]
    llm.close()
    with pytest.raises(StartupError, match="needs 3 ranks"), LLM(checkpoint(), dp=3, workers=pool):
        pass
    for dp in (1, 2):
        with LLM(checkpoint(), dp=dp, workers=pool, **CPU) as again:
            assert [rank["pid"] for rank in again.status()["ranks"]] == pids[:dp]
            with pytest.raises(StartupError, match="another model"):
                LLM(checkpoint(), pp=2, workers=pool).generate("Hi")


def test_replicas_are_refused_under_the_users_launcher(checkpoint, monkeypatch):
    monkeypatch.setenv(RANKS_VARIABLE, "2")
    with pytest.raises(StartupError, match=r"2 replicas.* mpiexec"), LLM(checkpoint(), dp=2):
        pass
