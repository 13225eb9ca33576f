"""Toy ranks whose data-parallel groups step together: each step blocks until all have come."""

import asyncio
import random

import pytest

from aserve.core.errors import EngineError
from tests.workers.harness import ToyWorkers, living, serving, toy_load
from tests.workers.test_deployment import run_random_load
from tests.workers.toy_rank import expected_reply

LAYOUTS = [dict(dp=4, ep=4), dict(dp=2, pp=2, ep=2), dict(dp=2, tp=2, ep=4), dict(dp=3, ep=3)]


@pytest.fixture(scope="module")
def pool():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MPIR_CVAR_CH4_CMA_ENABLE", "0")  # large messages need both ranks' calls
        with ToyWorkers(4) as workers:
            yield workers


async def run_uneven_load(workers, seed, jitter):
    """Some groups idle, one is swamped, and the model closes while steps are being agreed on."""
    rng, layout = random.Random(seed), LAYOUTS[seed % len(LAYOUTS)]
    dp, stages = layout["dp"], layout.get("pp", 1)
    script = {"seed": seed, "jitter": jitter, "asynchronous": seed // 4 % 2, "alternatives": 8000}
    async with serving(toy_load(script, stall_timeout=30, **layout), workers) as client:
        prompt = [(seed + index) % 251 for index in range(20_000)]
        long = client.submit(prompt, 3, rng.randrange(dp))
        for busy in rng.sample(range(dp), dp - 1), [*range(dp), *[rng.randrange(dp)] * 4]:
            await run_random_load(client, rng.random(), stages, requests=12, groups=busy)
        await client.until(lambda: long in client.ended)
        assert client.tokens[long] == expected_reply(prompt, 3, stages)
        endless = [client.submit([1], 10_000, group) for group in range(dp)]
        await client.until(lambda: client.tokens[rng.choice(endless)])
    assert living(client.pids) == client.pids, "the ranks did not unload, and were ended"


@pytest.mark.parametrize("seed", [0, 5])
async def test_replies_survive_uneven_load_aborts_and_delays(pool, seed):
    await run_uneven_load(pool, seed, jitter=0.002)


async def test_a_server_with_no_requests_takes_no_steps(pool, tmp_path):
    diary = tmp_path / "diary"
    async with serving(toy_load({"diary": str(diary)}, dp=2, ep=2), pool) as client:
        assert await client.generate([1, 2], 3, group=1) == expected_reply([1, 2], 3, 1)
        await asyncio.sleep(0.3)
        assert await client.generate([4], 2, group=0) == expected_reply([4], 2, 1)
        assert [client.by_group[group].steps for group in range(2)] == [2, 3]
    steps = [line for line in diary.read_text().splitlines() if line != "close"]
    assert steps == [f"step {number}" for number in range(5)]


async def test_an_idle_group_that_hangs_is_a_stall(pool):
    script = {"rank": 1, "step": 3, "fault": "block"}
    async with serving(toy_load(script, dp=2, ep=2, stall_timeout=2), pool) as client:
        with pytest.raises(EngineError, match=r"No progress.*rank 1 .* `compute in step 3`"):
            await client.generate([1], 100, group=0)
