"""The GPU's padded shapes, work lists and Triton kernels as one engine, in Triton's interpreter."""

import pytest
import torch

from aserve.kernels.suite import triton_kernels
from aserve.runner import executor, inputs, metadata, runner
from aserve.runner.shapes import Shapes
from tests.engine import Engine


def gpu_builder(spec, capacity, device, dtype):
    return metadata.GroupedQueryBuilder(spec, capacity, device)


def padded_shapes(capacity, padded, verifies):
    return Shapes(capacity, padded=True, verifies=verifies)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU tests run all this for real")
@pytest.mark.lengthy
def test_windows_and_drafts_give_the_torch_kernels_tokens(checkpoint, monkeypatch):
    sizes = dict(num_hidden_layers=2, max_window_layers=1, sliding_window=6)
    folder, prompts = checkpoint("qwen2", **sizes), [[40] * 20, [7]]
    options = dict(speculative="ngram", kv_cache_tokens=128, max_num_seqs=8)
    sampling = dict(max_tokens=12, temperature=1.0, seed=3, logit_bias={40: 14.0, 41: 12.0})
    with Engine(folder, **options) as engine:
        wanted = engine.generate(prompts, **sampling)
    monkeypatch.setattr(runner, "choose_kernels", lambda *_, **__: triton_kernels())
    monkeypatch.setattr(inputs, "metadata_builder", gpu_builder)
    monkeypatch.setattr(executor, "Shapes", padded_shapes)
    with Engine(folder, **options) as engine:
        assert engine.runner.path["kernels"] == "triton" and engine.capacity.windows == (None, 6)
        replies = engine.generate(prompts, **sampling)
    assert any(plan.drafts for plan in engine.plans)
    for got, reply in zip(replies, wanted, strict=True):
        assert got.tokens == reply.tokens
        assert got.logprobs == pytest.approx(reply.logprobs, abs=1e-3)
