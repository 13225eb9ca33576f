"""The later families with drafts, on several ranks, quantized, and in multimodal checkpoints."""

import copy

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from aserve import LLM
from tests.checkpoints import MORE_FAMILIES, SMALL, write_tokenizer
from tests.engine import Engine, Oracle
from tests.models.quantized import write_mxfp4, write_quantized
from tests.models.test_quantization import scores
from tests.models.test_transformers import DEVICES, random_prompts

EXACT = dict(device="cpu", dtype="float32")
# Prompts and replies of three distinct tokens are full of n-gram matches, most of which mislead.
THREE = [5, 6, 7]
DRAFTING = [[THREE[token % 3] for token in prompt] for prompt in random_prompts(150, 45)]
SAMPLING = dict(max_tokens=10, temperature=0, logit_bias=dict.fromkeys(THREE, 50.0))


def check_among_three(oracle, prompt, tokens, logprobs):
    lines = oracle.logprobs(prompt + tokens)[len(prompt) - 1 :]
    chosen = lines[range(len(lines)), tokens]
    assert len(tokens) == 10 and (lines[:, THREE].amax(1) - chosen).max() <= 1e-3
    assert logprobs == pytest.approx(chosen.tolist(), abs=1e-3)


def check_on_ranks(folder, oracle, **options):
    with LLM(folder, **EXACT, **options) as llm:
        streams = [llm.generate(prompt, logprobs=0, **SAMPLING) for prompt in DRAFTING]
        replies = [stream.result() for stream in streams]
    for prompt, reply in zip(DRAFTING, replies, strict=True):
        check_among_three(oracle, prompt, reply.token_ids, reply.logprobs)


@pytest.mark.parametrize("family", MORE_FAMILIES)
def test_drafts_that_are_mostly_rejected(checkpoint, family):
    folder = checkpoint(family, vocab_size=259)
    with Engine(folder, speculative="ngram", kv_cache_tokens=1024, max_num_seqs=16) as engine:
        replies = engine.generate(DRAFTING, **SAMPLING)
    assert any(plan.drafts for plan in engine.plans)
    oracle = Oracle(folder)
    for prompt, reply in zip(DRAFTING, replies, strict=True):
        check_among_three(oracle, prompt, reply.tokens, reply.logprobs)


@pytest.mark.parametrize("family", MORE_FAMILIES)
def test_two_stages_of_two_ranks_with_drafts(pool, checkpoint, family):
    folder = checkpoint(family, vocab_size=259)  # `LLM` samples only the tokenizer's ids
    ep = 2 if family in ("glm4_moe", "gemma4_text/experts") else 1
    check_on_ranks(folder, Oracle(folder), workers=pool, tp=2, pp=2, ep=ep, speculative="ngram")


def test_three_stages_leave_the_last_one_all_that_share_a_cache(pool, checkpoint):
    """An even split would put the sources, layers 2 and 3, on other stages than their readers."""
    folder = checkpoint("gemma4_text/shared", vocab_size=259, num_kv_shared_layers=4)
    check_on_ranks(folder, Oracle(folder), workers=pool, pp=3)


@pytest.mark.parametrize("device", DEVICES)
def test_mxfp4_matches_its_dequantized_twin(checkpoint, tmp_path, device):
    (narrow, wide), (prompt,) = write_mxfp4(checkpoint("gpt_oss"), tmp_path), random_prompts(140)
    with Engine(narrow, device=device, kv_cache_tokens=1024, max_num_seqs=2) as engine:
        assert engine.runner.path["weights"] == "mxfp4, plain" and not engine.runner.warnings
        Oracle(wide).check_greedy(prompt, *engine.generate([prompt]))


def test_gpt_oss_follows_its_swiglu_limit(checkpoint):
    folder, (prompt,) = checkpoint("gpt_oss", swiglu_limit=1.5), random_prompts(20)
    with Engine(folder) as engine:
        Oracle(folder).check_greedy(prompt, *engine.generate([prompt]))


def test_mxfp4_experts_are_sharded_both_ways_at_once(pool, checkpoint, tmp_path):
    narrow, wide = write_mxfp4(checkpoint("gpt_oss", vocab_size=259), tmp_path)
    check_on_ranks(narrow, Oracle(wide), workers=pool, tp=4, ep=2)


@pytest.mark.parametrize("family", MORE_FAMILIES)
def test_nvfp4_checkpoints_and_fp8(checkpoint, tmp_path, family):
    (prompt,) = random_prompts(30)
    narrow, wide = write_quantized(checkpoint(family), tmp_path, "modelopt nvfp4", "per_layer")
    exact = Oracle(wide).scores(prompt)
    got, path = scores(narrow, prompt)
    assert "nvfp4" in path["weights"] and (got - exact).abs().max() < 1e-3
    got, path = scores(wide, prompt, quantization="fp8", kv_cache_dtype="fp8")
    assert path["weights"] == "fp8" and 1e-3 < (got - exact).abs().median() < 0.4 * exact.std()


@pytest.mark.parametrize("outer", ["gemma3", "gemma4", "gemma4_unified"])
def test_a_multimodal_checkpoint_runs_as_its_text_model(tmp_path, outer):
    vision = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
    text = SMALL | MORE_FAMILIES["gemma3_text" if outer == "gemma3" else "gemma4_text/experts"]
    towers = dict(vision_config=vision)
    if outer == "gemma4_unified":
        towers, text = {}, text | dict(enable_moe_block=False)
    config = AutoConfig.for_model(outer, text_config=copy.deepcopy(text), **towers)
    torch.manual_seed(0)
    AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path)
    write_tokenizer(tmp_path)
    (prompt,) = random_prompts(40)
    with Engine(tmp_path) as engine:
        assert not engine.runner.warnings
        Oracle(tmp_path).check_greedy(prompt, *engine.generate([prompt]))
