"""Requests, changes and deaths of ranks in random order, over scripted ranks."""

import asyncio
import json
import os
import random
import shutil
from collections import defaultdict
from contextlib import suppress

import pytest

from aserve.core.errors import EngineError, RequestError
from tests.llm import scripted
from tests.llm.harness import scripted_engine


@pytest.fixture
def states(monkeypatch):
    """By request's seed: the weights and the adapter that each of its tokens came from."""
    seen = defaultdict(set)

    class Deployment(scripted._Deployment):
        def __init__(self, ranks, load, on_output):
            super().__init__(ranks, load, on_output)
            self.weights, self.asleep = load.weights, False
            self.adapters = {each.id for each in load.adapters}

        async def run(self, command):
            await asyncio.sleep(0.003)
            if self.dead:
                raise await self.failure()
            named = {each.id for each in command.adapters}
            if command.action in ("settle", "update weights", "sleep"):
                assert not self.requests
            if command.action == "update weights":
                self.weights = command.folder
            elif command.action == "read adapters":
                self.adapters |= named
            elif command.action == "keep adapters":
                assert named <= self.adapters
                self.adapters = named
            elif command.action in ("sleep", "wake up"):
                self.asleep = command.action == "sleep"

        def _advance(self, submit, output):
            adapter = submit.sampling.adapter
            runnable = not self.asleep and adapter in (0, *self.adapters)
            seen[submit.sampling.seed].add((self.weights, adapter) if runnable else "fault")
            super()._advance(submit, output)

    monkeypatch.setattr(scripted, "_Deployment", Deployment)
    return seen


@pytest.mark.parametrize("layout", [{}, dict(dp=2), dict(dp=2, ep=2)], ids=str)
@pytest.mark.parametrize("seed", range(20 if os.environ.get("ASERVE_TEST_SLOW") else 1))
async def test_no_reply_mixes_weights_or_is_lost(tmp_path, monkeypatch, states, layout, seed):
    rng, generations = random.Random(seed), []
    for folder in "model", "adapter":
        (tmp_path / folder).mkdir()
    (tmp_path / "adapter/adapter_config.json").write_text(json.dumps({"r": 8}))
    (tmp_path / "adapter/adapter_model.safetensors").touch()

    async def traffic():
        while True:
            adapter = rng.choice([None, *admin.adapters.named])
            settings = dict(seed=1 + len(generations), max_tokens=rng.randint(1, 12))
            generations.append(harness.submit(adapter=adapter, **settings))
            if rng.random() < 0.03:
                rng.choice([*harness.ranks.replicas.values()]).kill()
            await asyncio.sleep(0.002)

    async with scripted_engine(tmp_path / "model", monkeypatch, **layout) as harness:
        admin, latest = harness.engine.admin, None
        sending = asyncio.create_task(traffic())
        for step in range(25):
            with suppress(EngineError, RequestError):  # ranks died, or the name is not loaded
                match rng.choice(["update", "load", "load", "unload", "sleep", "wake", "wake"]):
                    case "update":
                        folder = str(shutil.copytree(tmp_path / "model", tmp_path / str(step)))
                        await admin.update_weights(folder)
                        latest = folder
                    case "load":
                        await admin.load_adapter(rng.choice("ab"), str(tmp_path / "adapter"))
                    case "unload":
                        await admin.unload_adapter(rng.choice("ab"))
                    case change:
                        await (admin.sleep if change == "sleep" else admin.wake_up)()
            await asyncio.sleep(0.005)
        await admin.wake_up()
        sending.cancel()
        await harness.settle()
        assert {each.weights for each in harness.ranks.replicas.values()} == {latest}
    states.pop(0, None)  # the requests by which a supervisor probes new ranks
    assert [each for each in states.values() if len(each) > 1 or "fault" in each] == []
    endings = {each.finish_reason or str(each.error)[:19] for each in generations}
    assert {"length"} <= endings <= {"length", "The model is asleep", "This request brough"}


async def test_closing_ends_a_change_that_waits(tmp_path, monkeypatch, states):
    async with scripted_engine(tmp_path, monkeypatch) as harness:
        harness.ranks.paused = True
        harness.submit()
        sleeping = asyncio.create_task(harness.engine.admin.sleep())
        await scripted.until(lambda: harness.engine.state == "sleeping")
    with pytest.raises(EngineError, match="closed"):
        await sleeping
