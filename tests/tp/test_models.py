"""Sharded models on real ranks, through the public API."""

import asyncio

import pytest

from aserve import LLM, StartupError, Workers
from tests.checkpoints import FAMILIES
from tests.engine import Oracle, Reply
from tests.pp.test_pipeline import TIGHT, errors, prompts, under_load

LAYOUTS = [dict(tp=2), dict(tp=3), dict(tp=4), dict(tp=2, pp=2)]
EXACT = dict(device="cpu", dtype="float32")
NARROW = [("llama", 64, False), ("llama", 256, False)]
UNPAIRED = [("granitemoe", 64, False), ("granitemoe", 64, True)]
STRATEGIES = {
    "auto": "oneshot up to",
    "oneshot": "oneshot",
    "twoshot": "twoshot",
    "min_latency": "oneshot up to 128 tokens, then twoshot",
    "nccl": "nccl",
    "symm_mem": "symm_mem",
}


def greedy(folder, **options):
    with LLM(folder, **options) as llm:
        streams = [llm.generate(p, max_tokens=6, temperature=0, logprobs=0) for p in prompts(3)]
        replies = [stream.result() for stream in streams]
        paths = [rank["path"] for rank in llm.status()["ranks"]]
    return [r.token_ids for r in replies], [x for r in replies for x in r.logprobs], paths


@pytest.mark.parametrize("family", FAMILIES)
def test_every_layout_gives_the_tokens_of_one_rank(pool, checkpoint, family):
    options = dict(folder=checkpoint(family), workers=pool, **EXACT)
    tokens, logprobs, _ = greedy(**options)
    for layout in LAYOUTS:
        for sharded in False, True:
            got = greedy(**options, **layout, shard_all_unprocessed=sharded)
            assert got[0] == tokens and got[1] == pytest.approx(logprobs, abs=1e-3)
            assert all(path["allreduce"].startswith("gloo") for path in got[2])
            if sharded:
                assert {path["replicated"] for path in got[2]} == {"none"}
            elif family == "granitemoe":
                assert all("router" in path["replicated"] for path in got[2])


@pytest.mark.parametrize("tp", [2, 4])
def test_nine_heads_and_three_kv_heads(pool, smollm, tp):
    with LLM(smollm, tp=tp, workers=pool, **EXACT) as llm:
        prompt = list(range(500, 520))
        reply = llm.generate(prompt, max_tokens=4, temperature=0, logprobs=0).result()
    Oracle(smollm).check_greedy(prompt, Reply(reply.token_ids, reply.logprobs))


@pytest.mark.lengthy
def test_every_way_of_sampling_under_load_with_biases_and_an_odd_vocabulary(pool, checkpoint):
    folder = checkpoint("llama", attention_bias=True, mlp_bias=True, vocab_size=301)
    runs = []
    for layout in {}, dict(tp=2, pp=2, **TIGHT), dict(tp=3, **TIGHT):
        with LLM(folder, workers=pool, **EXACT, **layout) as llm:
            runs.append(asyncio.run(under_load(llm)))
    for expected, *replies in zip(*runs, strict=True):
        for reply in replies:
            assert reply.token_ids == expected.token_ids
            assert reply.prompt_logprobs == pytest.approx(expected.prompt_logprobs, abs=1e-3)


@pytest.mark.parametrize("layout", [dict(tp=2), dict(tp=2, ep=2, pp=2)])
def test_a_step_so_large_that_its_last_mlp_takes_only_sampled_tokens(pool, checkpoint, layout):
    folder, prompt = checkpoint("deepseek_v3", vocab_size=259), list(range(3, 253)) * 2
    sizes = dict(max_num_seqs=8, max_num_batched_tokens=1024, kv_cache_tokens=4096)
    with LLM(folder, workers=pool, **EXACT, **layout, **sizes) as llm:
        batch = [prompt[start:] for start in range(8)]
        streams = [llm.generate(p, max_tokens=3, temperature=0, logprobs=0) for p in batch]
        replies = [stream.result() for stream in streams]
    oracle = Oracle(folder)
    for each, reply in zip(batch, replies, strict=True):
        oracle.check_greedy(each, Reply(reply.token_ids, reply.logprobs))


def test_ranks_that_compile_nothing_do_not_import_dynamo(checkpoint, monkeypatch, capfd):
    folder = checkpoint("deepseek_v32")
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    greedy(folder, tp=2, **EXACT)
    imports = capfd.readouterr().err
    assert "aserve.comm.tensor_parallel" in imports and "torch._dynamo.eval_frame" not in imports


def test_a_strategy_that_cannot_run_says_why(pool, checkpoint):
    with pytest.raises(StartupError, match=r"allreduce=twoshot cannot run: .* on the CPU"):
        greedy(checkpoint(), tp=2, allreduce="twoshot", workers=pool, **EXACT)


@pytest.mark.gpu
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("models", [NARROW, UNPAIRED], ids=["narrow", "unpaired"])
def test_two_ranks_on_one_gpu(checkpoint, strategy, models):
    """Narrow models leave most of a warp idle, which is where fused kernels have hung."""
    options = dict(device="cuda", dtype="bfloat16", share_gpu=True, max_num_seqs=8, **TIGHT)
    with Workers(2) as pool:
        for family, hidden, sharded in models:
            folder = checkpoint(family, hidden_size=hidden, num_hidden_layers=2)
            oracle = Oracle(folder)
            with LLM(folder, workers=pool, **options) as llm:
                bound = 2 * errors(llm, oracle).mean()
            for eager in False, True:
                layout = dict(tp=2, allreduce=strategy, shard_all_unprocessed=sharded)
                with LLM(folder, workers=pool, enforce_eager=eager, **layout, **options) as llm:
                    assert errors(llm, oracle).mean() <= bound
                    for rank in llm.status()["ranks"]:
                        assert rank["path"]["allreduce"].startswith(STRATEGIES[strategy])
                        assert (rank["path"]["graphs"] == "0") == eager
