"""In float32, tokens and logprobs are those of transformers, however the work is cut."""

import random

import pytest
import torch

from aserve.models.llama import LlamaLayer
from tests.checkpoints import FAMILIES, MORE_FAMILIES
from tests.engine import Engine, Oracle

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
ROPES = {
    "linear": dict(factor=4.0),
    "dynamic": dict(factor=2.0),
    "llama3": dict(
        factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64
    ),
    "yarn": dict(factor=16.0, original_max_position_embeddings=64),
}


def random_prompts(*lengths):
    rng = random.Random(sum(lengths))
    return [rng.choices(range(3, 259), k=length) for length in lengths]


@pytest.fixture(scope="module", params=[*FAMILIES, *MORE_FAMILIES, "smollm"])
def folder(request, checkpoint):
    if request.param == "smollm":
        return request.getfixturevalue("smollm")
    return checkpoint(request.param)


@pytest.fixture(scope="module")
def oracle(folder):
    return Oracle(folder)


@pytest.mark.parametrize("device", DEVICES)
def test_alone_batched_and_on_a_prefix_hit(folder, oracle, device):
    prompts = random_prompts(150, 1, 2, 17, 48)
    with Engine(folder, device=device, kv_cache_tokens=2048, max_num_seqs=8) as engine:
        path = engine.runner.path
        assert path["kernels"] == {"cpu": "torch", "cuda": "triton"}[device]
        assert (path["graphs"] != "0") == (device == "cuda") and not engine.runner.warnings
        (alone,) = engine.generate(prompts[:1])
        batched = engine.generate(prompts)
    assert alone.cached == 0 and batched[0].cached >= 128
    for prompt, reply in zip([prompts[0], *prompts], [alone, *batched], strict=True):
        oracle.check_greedy(prompt, reply)


@pytest.mark.parametrize("device", DEVICES)
def test_chunked_and_preempted(folder, oracle, device):
    page = {"cpu": 16, "cuda": 128}[device]
    prompts = random_prompts(page - 3, page - 2, page - 1)
    if oracle.model.config.model_type == "deepseek_v32":
        # As drawn, two of the indexer's scores tie within float32's rounding, so either may be
        # chosen. Rotated, the closest call is 1e-5 of the largest score.
        prompts = [prompt[4:] + prompt[:4] for prompt in prompts]
    options = dict(kv_cache_tokens=5 * page, max_num_batched_tokens=page // 2 + 3, max_num_seqs=4)
    with Engine(folder, device=device, **options) as engine:
        replies = engine.generate(prompts, max_tokens=page + 8, prompt_logprobs=0)
        assert engine.scheduler.counters().preemptions > 0
    for prompt, reply in zip(prompts, replies, strict=True):
        assert len(reply.tokens) == page + 8
        oracle.check_greedy(prompt, reply)
        assert reply.prompt_logprobs == pytest.approx(oracle.scores(prompt).tolist(), abs=1e-3)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_a_large_step_runs_its_last_mlp_for_sampled_tokens(checkpoint, monkeypatch, family, device):
    folder, heights, run = checkpoint(family), set(), LlamaLayer.__call__

    def watched(*arguments):
        x, residual = run(*arguments)
        heights.add((len(arguments[1]), len(x)))
        return x, residual

    monkeypatch.setattr(LlamaLayer, "__call__", watched)
    prompts, oracle = random_prompts(300, 1, 200, 400), Oracle(folder)
    options = dict(kv_cache_tokens=2048, max_num_seqs=4, max_num_batched_tokens=512)
    with Engine(folder, device=device, **options) as engine:
        trimmed = engine.generate(prompts)
        assert (512, 4) in heights
        scored = engine.generate(prompts, prompt_logprobs=0)
    for prompt, reply, whole in zip(prompts, trimmed, scored, strict=True):
        oracle.check_greedy(prompt, reply)
        if len(prompt) > 1:
            assert whole.prompt_logprobs == pytest.approx(oracle.scores(prompt).tolist(), abs=1e-3)


@pytest.mark.parametrize("kind", ROPES)
def test_rope_scalings(checkpoint, kind):
    rope = dict(rope_type=kind, rope_theta=5000.0, **ROPES[kind])
    folder = checkpoint("llama", rope_parameters=rope)
    (prompt,) = random_prompts(300)
    with Engine(folder) as engine:
        Oracle(folder).check_greedy(prompt, *engine.generate([prompt]))


@pytest.mark.parametrize("device", DEVICES)
def test_biases_and_odd_sizes(checkpoint, device):
    sizes = dict(head_dim=24, num_attention_heads=6, hidden_size=72, intermediate_size=100)
    folder = checkpoint("llama", attention_bias=True, mlp_bias=True, vocab_size=301, **sizes)
    (prompt,) = random_prompts(200)
    with Engine(folder, device=device, kv_cache_tokens=512, enforce_eager=True) as engine:
        Oracle(folder).check_greedy(prompt, *engine.generate([prompt]))


def test_alternatives_are_the_likeliest_tokens(checkpoint):
    prompts = random_prompts(9, 20, 5)
    with Engine(checkpoint()) as engine:
        replies = engine.run(
            [(prompt, dict(top_logprobs=n)) for prompt, n in zip(prompts, (2, 0, 5), strict=True)]
        )
    assert replies[1].alternatives == [None] * 12
    for index, count in (0, 2), (2, 5):
        lines = Oracle(checkpoint()).logprobs(prompts[index] + replies[index].tokens)[-12:]
        best = lines.topk(count)
        got = torch.tensor(replies[index].alternatives)
        assert got[..., 0].tolist() == best.indices.tolist()
        assert torch.allclose(got[..., 1], best.values, atol=1e-3)
        assert replies[index].logprobs == [line[0][1] for line in replies[index].alternatives]
