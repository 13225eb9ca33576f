"""Real rank processes that serve a toy model."""

import asyncio
import json
import random

import psutil
import pytest

from aserve.core.errors import StartupError
from tests.workers.harness import ToyWorkers, living, serving, toy_load
from tests.workers.toy_rank import expected_reply


@pytest.fixture(scope="module")
def pool():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MPIR_CVAR_CH4_CMA_ENABLE", "0")  # large messages need both ranks' calls
        patch.setenv("OMPI_MCA_btl_vader_single_copy_mechanism", "none")
        with ToyWorkers(4) as workers:
            yield workers


async def run_random_load(client, seed, stages, requests=24, groups=(0,)):
    groups = iter(random.Random(seed).choices(groups, k=requests))
    rng, asked, aborted = random.Random(seed), {}, set()
    for _ in range(requests):
        prompt = [7] * rng.choice([0, 12]) + rng.choices(range(251), k=rng.randint(1, 30))
        count = rng.randint(1, 24)
        asked[client.submit(prompt, count, next(groups))] = expected_reply(prompt, count, stages)
        if rng.random() < 0.25:
            aborted.add(victim := rng.choice(list(asked)))
            client.abort(victim)
        await asyncio.sleep(rng.random() * 0.003)
    await client.until(lambda: set(asked) - aborted <= set(client.ended))
    await client.all_pages_return()
    for request, reply in asked.items():
        tokens = client.tokens[request]
        assert tokens == (reply[: len(tokens)] if request in aborted else reply)


async def test_a_lone_rank_never_loads_mpi_and_ends_with_its_pool():
    with ToyWorkers(1) as workers:
        async with serving(toy_load(), workers) as client:
            assert await client.generate([1, 2, 3], 9) == expected_reply([1, 2, 3], 9, 1)
            libraries = [part.path for part in psutil.Process(client.pids[0]).memory_maps()]
            assert any("libtorch" in path for path in libraries)
            assert not any("mpi4py" in path for path in libraries)
            assert [progress.phase for progress in client.progress] == ["weights"]
    assert not living(client.pids)


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("stages", [1, 2, 3, 4])
async def test_replies_survive_aborts_preemption_and_delays(pool, stages, asynchronous):
    script = {"seed": stages, "jitter": 0.002, "asynchronous": asynchronous}
    load = toy_load(script, pp=stages, kv_cache_tokens=96, max_num_batched_tokens=16)
    async with serving(load, pool) as client:
        assert client.deployment.ready.capacity.pages == 96 // 4  # the least that any rank holds
        await run_random_load(client, stages, stages)
        # Each of these fits when it is admitted, and together they outgrow the cache.
        prompts = {client.submit([7] * 12 + [last], 40): [7] * 12 + [last] for last in range(3)}
        await client.until(lambda: set(prompts) <= set(client.ended))
        for request, prompt in prompts.items():
            assert client.tokens[request] == expected_reply(prompt, 40, stages)
        assert client.counters.preemptions and client.cached


@pytest.mark.parametrize("stages", [3, 4])
async def test_plans_and_results_of_rendezvous_size_arrive(pool, stages):
    script = {"jitter": 0.02, "asynchronous": True, "alternatives": 30_000}
    prompt = [index % 251 for index in range(60_000)]
    async with serving(toy_load(script, pp=stages), pool) as client:
        assert await client.generate(prompt, 5) == expected_reply(prompt, 5, stages)


async def test_closing_in_mid_flight_leaves_the_ranks_fit_for_the_next_model(pool):
    pids = set()
    for seed in range(6):
        async with serving(toy_load({"seed": seed, "jitter": 0.005}, pp=4), pool) as client:
            pids.update(client.pids)
            for number in range(8):
                client.submit([number], 10_000)
            assert await client.generate([seed], 3) == expected_reply([seed], 3, 4)
    assert len(pids) == 4


async def test_a_request_read_together_with_the_order_to_close_starts_no_step(pool, caplog):
    async with serving(toy_load(pp=2), pool) as before:
        leader = psutil.Process(before.pids[0])
        leader.suspend()
        before.submit([1], 5)
        asyncio.get_running_loop().call_later(0.1, leader.resume)
    assert not caplog.records
    async with serving(toy_load(pp=2), pool) as after:
        assert after.pids == before.pids


async def test_no_rank_closes_while_another_has_a_step_to_run(pool, tmp_path):
    diary = tmp_path / "diary"
    script = {"rank": 2, "step": 0, "fault": "spin", "seconds": 0.5, "diary": str(diary)}
    async with serving(toy_load(script, pp=3), pool) as client:
        client.submit([1], 5)
        while not diary.exists():  # noqa: ASYNC110
            await asyncio.sleep(0.001)
    events = [line.split()[0] for line in diary.read_text().splitlines()]
    assert events[-3:] == ["close"] * 3 and events.count("step") % 3 == 0


@pytest.mark.parametrize(("rank", "moment"), [(0, "load"), (2, "load"), (1, "start")])
async def test_a_refusal_names_its_rank_and_keeps_the_pool(pool, rank, moment):
    async with serving(toy_load(pp=3), pool) as before:
        pass
    script = {"rank": rank, "step": moment, "fault": "refuse"}
    with pytest.raises(StartupError, match=f"Rank {rank} failed: There is too little memory"):
        async with serving(toy_load(script, pp=3), pool):
            pass
    async with serving(toy_load(pp=3), pool) as after:
        assert await after.generate([5], 4) == expected_reply([5], 4, 3)
    assert after.pids == before.pids


async def test_a_request_that_cannot_run_fails_alone(pool):
    async with serving(toy_load(pp=2, kv_cache_tokens=16), pool) as client:
        assert await client.generate([1] * 16, 4) == []
        assert "cannot be continued" in client.ended[0]
        assert await client.generate([1], 4) == expected_reply([1], 4, 2)


async def test_a_pool_says_why_it_cannot_take_a_model(pool, tmp_path):
    async def refused(message, **options):
        with pytest.raises(StartupError, match=message):
            async with serving(toy_load(**options), pool):
                pass

    await refused("needs 5 ranks; the pool has 4", pp=5)
    await refused("needs a layer for each stage", pp=9)
    await refused("trace cannot be written", trace=str(tmp_path / "absent" / "trace.json"))
    async with serving(toy_load(), pool):
        await refused("serve another model")


async def test_the_trace_shows_each_step_passing_through_every_rank(pool, tmp_path):
    path = tmp_path / "trace.json"
    async with serving(toy_load(pp=3, trace=str(path)), pool) as client:
        await client.generate([1, 2], 6)
    spans = {
        (event["pid"], event["name"], event["args"].get("step")): event
        for event in json.loads(path.read_text())
    }
    for step in range(6):
        for rank in (1, 2):
            sent = spans[rank - 1, f"send to rank {rank}", step]
            received = spans[rank, f"receive from rank {rank - 1}", step]
            computed = spans[rank, "compute", step]
            ends = [span["ts"] + span["dur"] for span in (received, computed)]
            assert computed["ts"] <= received["ts"] and sent["ts"] <= ends[0] <= ends[1]


async def test_ranks_listen_on_loopback_alone(pool):
    async with serving(toy_load(pp=4), pool) as client:
        ranks = [psutil.Process(pid) for pid in client.pids]
        listening = [
            connection.laddr.ip
            for process in [*ranks, ranks[0].parent()]
            for connection in process.net_connections()
            if connection.status == psutil.CONN_LISTEN
        ]
    assert set(listening) == {"127.0.0.1"}
