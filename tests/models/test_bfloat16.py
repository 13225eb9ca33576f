"""In BF16, logprobs are within twice the error that transformers itself makes in BF16."""

import os
import random
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer

from tests.engine import Engine, Oracle

EVERY_EXPERT = dict(num_experts_per_tok=9, topk_group=3)  # so rounding changes no choice
TEXT = (
    "The river rises in the hills north of the town and reaches the sea after ninety miles. "
    "Barges once carried coal, salt and timber along it, until the railway took their trade. "
)


@pytest.fixture(params=["small", "latent", "smollm", "large"])
def folder(request, checkpoint):
    if request.param == "small":
        return checkpoint("qwen3", head_dim=128)
    if request.param == "latent":
        return checkpoint("deepseek_v3", **EVERY_EXPERT)
    if request.param == "smollm":
        return request.getfixturevalue("smollm")
    if "ASERVE_TEST_LARGE" not in os.environ:
        pytest.skip("ASERVE_TEST_LARGE names no checkpoint")
    return Path(os.environ["ASERVE_TEST_LARGE"])


@pytest.mark.parametrize("instructions", ["BF16", "AVX512", "AVX2"])
@pytest.mark.parametrize(
    ("family", "config"),
    [("qwen2", {}), ("qwen3", {}), ("deepseek_v3", EVERY_EXPERT)],
    ids=["biases", "tied head", "latent"],
)
def test_on_a_cpu(checkpoint, monkeypatch, family, config, instructions):
    path = "torch+onednn" if instructions == "BF16" else "torch+widening"
    if instructions != "BF16":
        monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: instructions)
    elif not torch.cpu._is_avx512_bf16_supported():
        pytest.skip("needs a CPU with BF16 instructions")
    folder, rng = checkpoint(family, **config), random.Random(0)
    prompts = [rng.choices(range(3, 259), k=k) for k in (130, 40, 2)]
    with Engine(folder, dtype="bfloat16", kv_cache_tokens=1024) as engine:
        assert engine.runner.path["kernels"] == path
        assert engine.runner.path["decode_kernels"] == "numba"
        assert engine.runner.path.get("prefill_gemm") == {"AVX2": "numba"}.get(instructions)
        replies = engine.generate(prompts, max_tokens=24, temperature=1.0, prompt_logprobs=0)
    sequences = [p + reply.tokens for p, reply in zip(prompts, replies, strict=True)]
    exact, narrow = (
        torch.cat(list(map(Oracle(folder, dtype).scores, sequences)))
        for dtype in (torch.float32, torch.bfloat16)
    )
    logprobs = torch.tensor([x for r in replies for x in r.prompt_logprobs + r.logprobs])
    ours, theirs = (logprobs - exact).abs(), (narrow - exact).abs()
    assert ours.mean() <= 2 * theirs.mean() and ours.max() <= 2 * theirs.max()


@pytest.mark.gpu
def test_on_a_gpu(folder):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    rng = random.Random(0)
    prompts = [rng.choices(range(3, tokenizer.get_vocab_size()), k=k) for k in (700, 130, 9)]
    prompts.append(tokenizer.encode(TEXT).ids)
    runs = {}
    for eager in False, True:
        options = dict(max_num_batched_tokens=448, max_num_seqs=8, kv_cache_tokens=4096)
        with Engine(folder, device="cuda", dtype="bfloat16", enforce_eager=eager, **options) as e:
            assert e.runner.path["kernels"] == "triton"
            assert (e.runner.path["graphs"] == "0") == eager
            replies = e.generate(prompts, max_tokens=64, temperature=1.0, prompt_logprobs=0)
        sequences = [p + reply.tokens for p, reply in zip(prompts, replies, strict=True)]
        runs[eager] = (
            sequences,
            torch.tensor([x for r in replies for x in r.prompt_logprobs + r.logprobs]),
        )
    scores = {}
    for dtype in torch.float32, torch.bfloat16:
        oracle = Oracle(folder, dtype, "cuda")
        for eager, (sequences, _) in runs.items():
            scores[eager, dtype] = torch.cat([oracle.scores(tokens) for tokens in sequences])
        del oracle
        torch.cuda.empty_cache()
    for eager, (_, logprobs) in runs.items():
        exact = scores[eager, torch.float32]
        ours, theirs = (logprobs - exact).abs(), (scores[eager, torch.bfloat16] - exact).abs()
        print(
            f"{folder.name} eager={eager}: mean {ours.mean():.4f} against {theirs.mean():.4f}, "
            f"worst {ours.max():.4f} against {theirs.max():.4f}"
        )
        assert ours.mean() <= 2 * theirs.mean() and ours.max() <= 2 * theirs.max()
