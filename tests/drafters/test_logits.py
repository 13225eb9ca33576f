"""A broken drafter is merely rejected, so its logits are held to other implementations'."""

from types import SimpleNamespace

import pytest
import torch

from aserve.kernels.sampling.reference import spread
from aserve.kernels.suite import triton_kernels
from aserve.models.drafters.dspark import BlockDrafter
from aserve.runner import executor, inputs, metadata, runner
from aserve.runner.draft_rounds import Round
from aserve.sched.draft_budget import DraftBudget
from tests.drafters.conftest import BUILDERS
from tests.engine import Engine
from tests.models.test_transformers import DEVICES, random_prompts
from tests.runner.test_interpreted import padded_shapes

# Between two tokens, which every drafter knows, about half the drafts are accepted.
COIN = dict(temperature=1.0, seed=1, logit_bias={40: 100.0, 42: 100.0})
SIZES = dict(kv_cache_tokens=1024, max_num_seqs=16, max_num_batched_tokens=24)


@pytest.fixture
def rounds(monkeypatch):
    """Each round's rows, lengths, logits, drafts and confidences. All drafts are always tried."""
    seen, sample, draft = [], Round.sample, BlockDrafter.draft

    def watched_sample(drafting, logits, offset, columns=None):
        if offset == 1:
            rows, positions = drafting._layout.samples[:, 0, : len(logits)].cpu()
            own = dict(rows=rows.tolist(), lengths=(positions - 1).tolist())
            seen.append(SimpleNamespace(**own, logits=[], drafts=[], chances=None))
        seen[-1].logits.append((logits if columns is None else spread(logits, columns)).cpu())
        drafts = sample(drafting, logits, offset, columns)
        seen[-1].drafts.append(drafts.tolist())
        return drafts

    def watched_draft(drafter, drafting):
        seen[-1].chances = chances = draft(drafter, drafting)
        return chances

    monkeypatch.setattr(Round, "sample", watched_sample)
    monkeypatch.setattr(BlockDrafter, "draft", watched_draft)
    monkeypatch.setattr(DraftBudget, "choose", lambda budget, requests, most: most)
    return seen


@torch.no_grad()
def check(case, engine, rounds, prompts, **sampling):
    """Returns how many requests' rounds it compared."""
    rounds.clear()
    engine.plans.clear()
    replies, checked = engine.generate(prompts, **sampling), 0
    rows = [each.row for plan in engine.plans for each in plan.admissions]
    texts = {row: p + r.tokens for row, p, r in zip(rows, prompts, replies, strict=True)}
    for each in rounds:
        for index, (row, length) in enumerate(zip(each.rows, each.lengths, strict=True)):
            if row not in texts or length + 6 >= len(texts[row]):  # near the end, positions run out
                continue
            drafts = [draft[index] for draft in each.drafts]
            wanted = case.logits(texts[row][: length + 1], drafts)
            if each.chances is not None:
                wanted, chances = wanted
                torch.testing.assert_close(each.chances[index].cpu(), chances, atol=1e-3, rtol=0)
            got = torch.stack([logits[index] for logits in each.logits])
            torch.testing.assert_close(got, wanted, atol=1e-3, rtol=0)
            checked += 1
    return checked


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", BUILDERS)
def test_draft_logits(drafter, rounds, name, device):
    """In a batch, after chunked prefill, after accepted and rejected drafts, and across pages."""
    case = drafter(name)
    options = dict(device=device, enforce_eager=True, num_speculative_tokens=3, **SIZES)
    with Engine(case.target, **case.options, **options) as engine:
        assert engine.runner.path["speculative"] == name.partition("/")[0]
        assert not engine.runner.warnings and "unused_drafter" not in engine.runner.path
        assert check(case, engine, rounds, random_prompts(27, 3), max_tokens=16, **COIN) >= 5
        counters = engine.scheduler.counters()
    assert 0 < counters.accepted_tokens < counters.drafted_tokens


@pytest.mark.parametrize("name", ["draft", "eagle3", "dspark", "dspark/v4"])
def test_a_prefix_hit_holds_the_drafters_cache_too(drafter, rounds, name):
    case, (prompt,) = drafter(name), random_prompts(40)
    with Engine(case.target, **case.options, **SIZES) as engine:
        engine.generate([prompt], max_tokens=1)
        assert check(case, engine, rounds, [[*prompt, 5]], max_tokens=9)
        assert engine.plans[0].starts == [32]


@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU tests run all this for real")
@pytest.mark.parametrize("name", ["eagle3", "dspark"])
@pytest.mark.lengthy
def test_padded_rounds_through_the_triton_kernels(drafter, rounds, monkeypatch, name):
    def gpu_builder(spec, capacity, device, dtype):
        return metadata.GroupedQueryBuilder(spec, capacity, device)

    monkeypatch.setattr(runner, "choose_kernels", lambda *_, **__: triton_kernels())
    monkeypatch.setattr(inputs, "metadata_builder", gpu_builder)
    monkeypatch.setattr(executor, "Shapes", padded_shapes)
    case, sizes = drafter(name), SIZES | dict(max_num_seqs=9, num_speculative_tokens=2)
    with Engine(case.target, **case.options, **sizes) as engine:
        assert check(case, engine, rounds, [[5, 6]], max_tokens=9, **COIN) >= 1
