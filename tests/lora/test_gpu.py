"""Adapters, updates and sleep inside CUDA graphs. They share one model, and so their kernels."""

import pytest
import torch

from aserve import LLM
from aserve.runner.graphs import Graphs
from tests.engine import Engine
from tests.lora.adapters import PROMPTS, PeftOracle, ask, load_adapters, obey, write_adapter
from tests.training.weights import trained

pytestmark = pytest.mark.gpu
GPU = dict(device="cuda", max_num_seqs=16, max_num_batched_tokens=640, kv_cache_tokens=1 << 16)


@pytest.fixture(scope="module")
def wide(checkpoint):
    """Its MLP weights and its caches are large enough for sleep to move them."""
    sizes = dict(hidden_size=512, intermediate_size=1408, head_dim=64, num_hidden_layers=2)
    return checkpoint("llama", vocab_size=259, initializer_range=0.05, **sizes)


@pytest.fixture(scope="module")
def two(wide, tmp_path_factory):
    settings = dict(r=16, lora_alpha=32), dict(r=4, lora_alpha=16, target_modules=["v_proj"])
    return [write_adapter(wide, tmp_path_factory.mktemp("lora"), **each) for each in settings]


def check_in_bfloat16(oracle, prompt, tokens, logprobs):
    """A wrong adapter is off by about five times this bound, or more."""
    wanted = oracle.scores(prompt + tokens)[len(prompt) - 1 :]
    assert (wanted - torch.tensor(logprobs)).abs().mean() < 0.08


def mixed_batch(engine, adapters):
    engine.scheduler.forget_prefixes()
    asked = [(prompt, id) for prompt in [*PROMPTS[:3], [*range(3, 259)]] for id in adapters]
    made = engine.run([(p, dict(adapter=id, temperature=1.0, seed=1)) for p, id in asked])
    return [(id, p, each.tokens, each.logprobs) for (p, id), each in zip(asked, made, strict=True)]


def test_steps_with_and_without_adapters_replay_their_own_graphs(wide, two, monkeypatch):
    oracles, replayed, replay = [PeftOracle(wide, each) for each in (None, *two)], [], Graphs.replay
    monkeypatch.setattr(Graphs, "replay", lambda it, key: replayed.append(key) or replay(it, key))
    with Engine(wide, dtype="bfloat16", **GPU) as engine:
        plain = mixed_batch(engine, [0])
        assert not load_adapters(engine, *two)
        assert mixed_batch(engine, [0]) == plain
        assert not any(getattr(key, "adapted", False) for key in replayed)
        for id, *reply in mixed_batch(engine, range(3)):
            check_in_bfloat16(oracles[id], *reply)
    adapted = {(key.kind, key.tokens > 512) for key in replayed if getattr(key, "adapted", False)}
    assert {("decode", False), ("prefill", True)} <= adapted


def test_only_the_first_sleep_captures_graphs(wide, two, tmp_path, monkeypatch):
    new = trained(wide, tmp_path)
    with Engine(new, dtype="bfloat16", **GPU) as engine:
        load_adapters(engine, *two)
        updated = mixed_batch(engine, range(3))
    with Engine(wide, dtype="bfloat16", **GPU) as engine:
        load_adapters(engine, *two)
        original = mixed_batch(engine, range(3))
        cache = sum(each.nbytes for each in engine.runner.executor.caches)
        allocated = torch.cuda.memory_allocated()
        assert obey(engine, "prepare to sleep") == obey(engine, "sleep") == ""
        assert torch.cuda.memory_allocated() < allocated - cache
        monkeypatch.setattr(Graphs, "capture", None)
        assert obey(engine, "wake up") == "" and mixed_batch(engine, range(3)) == original
        assert obey(engine, "check weights", folder=str(new)) == ""
        obey(engine, "update weights", folder=str(new))
        assert mixed_batch(engine, range(3)) == updated != original
        assert obey(engine, "prepare to sleep") == obey(engine, "sleep") == ""
        obey(engine, "update weights", folder=str(wide))
        assert obey(engine, "wake up") == "" and mixed_batch(engine, range(3)) == original


@pytest.mark.parametrize("tp", [1, 2])
def test_graphs_are_captured_beside_a_running_reply(wide, two, tp):
    base, adapted = PeftOracle(wide), PeftOracle(wide, two[0])

    def check(oracle, stream):
        completion = stream.result()
        check_in_bfloat16(oracle, PROMPTS[0], completion.token_ids, completion.logprobs)

    with LLM(wide, dtype="bfloat16", tp=tp, share_gpu=True, **GPU) as llm:
        running = ask(llm, PROMPTS[0], tokens=900 if tp == 1 else 30)
        llm.load_adapter("a", two[0])
        check(adapted, ask(llm, PROMPTS[0], "a"))
        check(base, running)
        llm.sleep()
        llm.wake_up()
        check(adapted, ask(llm, PROMPTS[0], "a"))
        assert llm.status()["restarts"] == 0
