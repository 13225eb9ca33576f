"""Experts over real ranks, through the public API."""

import os

import pytest

from aserve import LLM, StartupError
from aserve.core.checkpoint import fetch_checkpoint
from tests.engine import Oracle, Reply
from tests.models.quantized import EXPERTS, write_quantized
from tests.pp.test_pipeline import TIGHT, errors, prompts

EXACT = dict(device="cpu", dtype="float32")


def check(folder, oracle, **options):
    """A lone request leaves every rank but one with no token to dispatch."""
    with LLM(folder, **options) as llm:
        for batch in prompts(3)[:1], prompts(3):
            streams = [llm.generate(p, max_tokens=4, temperature=0, logprobs=0) for p in batch]
            for prompt, stream in zip(batch, streams, strict=True):
                reply = stream.result()
                oracle.check_greedy(prompt, Reply(reply.token_ids, reply.logprobs))
        return llm.status()["ranks"]


@pytest.mark.parametrize(
    "family", ["granitemoe", "mixtral", "qwen3_moe", "deepseek_v2", "deepseek_v3"]
)
def test_every_layout_gives_the_tokens_of_transformers(pool, checkpoint, family):
    """The families have 6, 5, 7 and 9 experts."""
    folder = checkpoint(family, vocab_size=259)
    oracle = Oracle(folder)
    assert len(check(folder, oracle, ep=2, workers=pool, **EXACT)) == 2
    for layout in dict(tp=2, ep=2, pp=2), dict(ep=4), dict(tp=4, ep=2, shard_all_unprocessed=True):
        assert len(check(folder, oracle, workers=pool, **layout, **EXACT)) == 4


@pytest.mark.parametrize(
    ("family", "scheme"),
    [
        ("deepseek_v3", "modelopt block"),
        ("deepseek_v3", "compressed nvfp4"),
        ("granitemoe", "compressed fp8 weights"),
    ],
)
def test_scales_are_cut_with_their_weights(pool, checkpoint, tmp_path, family, scheme):
    source = checkpoint(family, **EXPERTS if family == "deepseek_v3" else dict(vocab_size=259))
    narrow, wide = write_quantized(source, tmp_path, scheme)
    for layout in dict(tp=2, shard_all_unprocessed=True), dict(ep=2, pp=2):
        check(narrow, Oracle(wide), workers=pool, **layout, **EXACT)


def test_layouts_that_cannot_work_say_why(pool, checkpoint, tmp_path):
    with pytest.raises(ValueError, match="ep=2 must divide tp=3"):
        LLM(checkpoint("mixtral"), tp=3, ep=2)
    blocks, _ = write_quantized(checkpoint("deepseek_v3", **EXPERTS), tmp_path, "deepseek")
    for folder, options, why in [
        (checkpoint(), dict(ep=2), "has 0 experts"),
        (blocks, dict(tp=3), "2 quantized blocks"),
        (checkpoint("mixtral"), dict(moe_backend="mega"), "mega cannot run: it needs a GPU"),
    ]:
        with pytest.raises(StartupError, match=why), LLM(folder, workers=pool, **options, **EXACT):
            pass


@pytest.mark.gpu
@pytest.mark.parametrize("layout", [dict(ep=2), dict(tp=2), dict(tp=2, shard_all_unprocessed=True)])
def test_two_ranks_on_one_gpu(checkpoint, layout):
    folder = checkpoint("deepseek_v3", num_hidden_layers=2, vocab_size=259)
    options = dict(device="cuda", dtype="float32", share_gpu=True, max_num_seqs=4, **TIGHT)
    for rank in check(folder, Oracle(folder), **layout, **options):
        assert rank["path"]["allreduce"].startswith("oneshot") and rank["path"]["graphs"] != "0"


@pytest.mark.gpu
def test_nvfp4_compiled_on_four_stages(pool, checkpoint, tmp_path):
    source = checkpoint("deepseek_v3", **EXPERTS | dict(num_hidden_layers=4))
    narrow, wide = write_quantized(source, tmp_path, "modelopt nvfp4")
    options = dict(device="cuda", dtype="bfloat16", share_gpu=True, max_num_seqs=4, **TIGHT)
    oracle = Oracle(wide)
    with LLM(narrow, pp=4, compile=True, workers=pool, **options) as llm:
        for run in range(16):
            print("run", run)
            assert errors(llm, oracle).median() < 0.05


@pytest.mark.skipif("ASERVE_TEST_SLOW" not in os.environ, reason="ASERVE_TEST_SLOW is not set")
def test_the_real_granite(pool):
    folder = fetch_checkpoint("ibm-granite/granite-3.1-1b-a400m-instruct")
    prompt, replies = list(range(500, 510)), []
    for layout in {}, dict(ep=2), dict(tp=2, ep=2, pp=2):
        with LLM(folder, workers=pool, kv_cache_tokens=64, **layout, **EXACT) as llm:
            replies.append(llm.generate(prompt, max_tokens=4, temperature=0, logprobs=0).result())
    oracle = Oracle(folder)
    for reply in replies:
        oracle.check_greedy(prompt, Reply(reply.token_ids, reply.logprobs))
