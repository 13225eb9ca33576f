"""Drafts change no reply, whatever else is going on."""

import os
import signal

import pytest

from aserve import LLM
from tests.drafters.test_logits import COIN
from tests.engine import Engine
from tests.models.test_transformers import DEVICES, random_prompts

EXACT = dict(device="cpu", dtype="float32", max_num_seqs=16)
DENSE = ["draft", "eagle3", "dspark", "mtp"]
RECURRENT = ["draft/recurrent", "eagle3/normed", "dspark/recurrent", "mtp/qwen"]
SETTINGS = [
    dict(temperature=0.0, logit_bias=COIN["logit_bias"], top_logprobs=2),
    COIN | dict(top_k=2, min_tokens=5, prompt_logprobs=0),
    COIN | dict(frequency_penalty=0.4),
    COIN | dict(allowed_token_ids=(40, 41, 42), bad_words=((40, 40, 40),)),
    COIN | dict(logit_bias={40: 100.0, 42: 97.0}, stop_token_ids=(42,)),
]
PENALIZED = COIN | dict(frequency_penalty=0.4)
# One bad word, as an `Engine` takes it and as an `LLM` does.
NO_RUN_OF_IDS, NO_RUN_OF_TEXT = dict(bad_words=((40, 40),)), dict(bad_words=["FF"])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", [*DENSE, *RECURRENT, "dspark/v4"])
@pytest.mark.usefixtures("patient_masks")
def test_every_way_of_sampling_with_preemption_and_prefix_hits(drafter, name, device):
    case, page = drafter(name), {"cpu": 16, "cuda": 128}[device]
    prompts = random_prompts(*range(page - 2, page + 3))
    requests = [
        (p, each | dict(max_tokens=page + 9)) for p, each in zip(prompts, SETTINGS, strict=True)
    ]
    options = dict(device=device, max_num_seqs=16, kv_cache_tokens=10 * page)
    with Engine(case.target, **options) as engine:
        wanted = engine.run(requests)
    with Engine(case.target, **case.options, **options) as engine:
        replies = engine.run(requests)
        again = engine.generate(
            [prompts[0] + wanted[0].tokens[:-8]], **requests[0][1] | dict(max_tokens=8)
        )
        counters = engine.scheduler.counters()
        assert counters.free_pages == engine.capacity.pages
    assert counters.preemptions and counters.drafted_tokens
    assert again[0].tokens == wanted[0].tokens[-8:]
    for got, reply in zip(replies, wanted, strict=True):
        assert got.tokens == reply.tokens
        assert got.logprobs == pytest.approx(reply.logprobs, abs=1e-3)
        assert got.prompt_logprobs == pytest.approx(reply.prompt_logprobs, abs=1e-3)


def test_a_drafter_with_the_targets_noise_and_weights_is_always_right(checkpoint):
    folder = checkpoint()
    with Engine(
        folder, draft_model=str(folder), max_num_seqs=16, num_speculative_tokens=2
    ) as engine:
        engine.generate(random_prompts(20), max_tokens=14, temperature=1.5, top_p=0.9, seed=5)
        counters = engine.scheduler.counters()
    assert counters.accepted_tokens == counters.drafted_tokens >= 8


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        *[(name, dict(tp=2, pp=2)) for name in ("draft", "eagle3", "dspark/dflash", "mtp/qwen")],
        ("dspark/v4", dict(tp=2, pp=2)),
        ("dspark/v4", dict(dp=2, ep=2)),
        ("mtp", dict(dp=2, tp=2, ep=4)),
    ],
)
@pytest.mark.usefixtures("patient_masks")
def test_stages_shards_and_groups(pool, drafter, name, layout):
    """As many drafts are accepted as on one rank, so a sharded drafter computes the same."""
    prompts, sampling = random_prompts(20, 3, 9), PENALIZED | dict(max_tokens=5)
    # Only in a pipeline does a confidence head cut drafts, and never the first.
    drafts = 1 if name == "dspark/v4" and "pp" in layout else 3
    case, longer = drafter(name), sampling | dict(max_tokens=24)
    masks = name in ("eagle3", "mtp")  # only some, since a mask worker is slow to start
    options = EXACT | case.options | dict(num_speculative_tokens=drafts)
    with Engine(case.target, **options) as engine:
        wanted, accepted = [], []
        for prompt in prompts:
            wanted += [each.tokens for each in engine.generate([prompt], **sampling)]
            accepted.append(engine.scheduler.counters().accepted_tokens)
    if masks:
        with Engine(case.target) as engine:
            masked = engine.generate(prompts[:2], **longer, **NO_RUN_OF_IDS)
    with LLM(case.target, workers=pool, **options, **layout) as llm:
        for prompt, tokens, count in zip(prompts, wanted, accepted, strict=True):
            assert llm.generate(prompt, **sampling).result().token_ids == tokens
            assert llm.status()["accepted_tokens"] == count
        if masks:
            before = llm.status()
            streams = [llm.generate(prompt, **longer, **NO_RUN_OF_TEXT) for prompt in prompts[:2]]
            assert [each.result().token_ids for each in streams] == [r.tokens for r in masked]
            right, tried = (
                llm.status()[n] - before[n] for n in ("accepted_tokens", "drafted_tokens")
            )
            assert 0 < right < tried


@pytest.mark.usefixtures("patient_masks")
def test_a_killed_rank(drafter):
    case, (prompt,) = drafter("eagle3/normed"), random_prompts(20)
    with Engine(case.target) as engine:
        (wanted,) = engine.generate([prompt], max_tokens=200, **PENALIZED, **NO_RUN_OF_IDS)
    with LLM(case.target, **EXACT, **case.options) as llm:
        tokens = []
        for token in llm.generate(prompt, max_tokens=200, **PENALIZED, **NO_RUN_OF_TEXT):
            if not tokens:
                os.kill(llm.status()["ranks"][0]["pid"], signal.SIGKILL)
            tokens.append(token.id)
        status = llm.status()
    assert tokens == wanted.tokens
    assert status["restarts"] == 1 and 0 < status["accepted_tokens"] < status["drafted_tokens"]
