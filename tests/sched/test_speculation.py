"""Speculation changes how many steps a reply takes, and nothing else."""

import pytest

from aserve import LLM
from tests.engine import Engine

# A strong bias leaves few tokens, so that a random model repeats itself.
FEW = {40: 14.0, 41: 12.0}
SAMPLINGS = [
    dict(temperature=0, logit_bias=FEW),
    dict(temperature=0.7, seed=3, logit_bias=FEW, top_k=2),
    dict(temperature=1.0, seed=4, logit_bias=FEW, frequency_penalty=0.05),
]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_greedy_and_sampled_replies_are_unchanged(checkpoint, device):
    runs, steps = [], []
    for speculative in None, "ngram":
        options = dict(device=device, speculative=speculative, kv_cache_tokens=1024)
        with Engine(checkpoint(), max_num_seqs=32, **options) as engine:
            requests = [
                ([7, 8, 9], each | dict(max_tokens=150, top_logprobs=1)) for each in SAMPLINGS
            ]
            runs.append(engine.run(requests[:2]))
            steps.append(engine.scheduler.counters().steps)
            runs[-1] += engine.run(requests[1:])
    assert steps[1] < 0.8 * steps[0]
    for plain, drafted in zip(*runs, strict=True):
        assert drafted.tokens == plain.tokens
        assert drafted.logprobs == pytest.approx(plain.logprobs, abs=1e-3)
        assert [a[0][0] for a in drafted.alternatives] == [a[0][0] for a in plain.alternatives]


def test_with_pipeline_and_tensor_parallelism(pool, checkpoint):
    replies, steps = [], []
    held = SAMPLINGS[2] | dict(response_format={"type": "regex", "regex": "([FG]{9}-){8}"})
    for layout in {}, dict(tp=2, pp=2, speculative="ngram"):
        with LLM(checkpoint(), device="cpu", dtype="float32", workers=pool, **layout) as llm:
            replies.append(llm.generate([7, 8, 9], max_tokens=80, **SAMPLINGS[0]).result())
            steps.append(llm._host.engine.supervisors[0].counters[0].steps)
            before = llm.status()
            replies.append(llm.generate([7, 8, 9], **held).result())
            right, tried = (
                llm.status()[n] - before[n] for n in ("accepted_tokens", "drafted_tokens")
            )
    for plain, drafted in zip(replies[:2], replies[2:], strict=True):
        assert drafted.token_ids == plain.token_ids and drafted.text == plain.text
    assert 0 < right < tried
    assert steps[1] < 0.8 * steps[0]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family", ["qwen2", "deepseek_v3"])  # with windows; latent attention
def test_drafts_stay_inside_the_overlap(checkpoint, family, device):
    sampling = SAMPLINGS[1] | dict(max_tokens=300)
    options = dict(device=device, kv_cache_tokens=2048, max_num_seqs=32)
    with Engine(checkpoint(family), **options) as engine:
        plain = engine.generate([[7, 8, 9], [40] * 9], **sampling)
    with Engine(checkpoint(family), speculative="ngram", **options) as engine:
        drafted = engine.generate([[7, 8, 9], [40] * 9], **sampling)
    assert [reply.tokens for reply in drafted] == [reply.tokens for reply in plain]
    verifying = [plan for plan in engine.plans if plan.drafts]
    # One piece a request, and the host sent no token or length: it had not seen them yet.
    assert len(verifying) > 10 and all(len({*plan.rows}) == len(plan.rows) for plan in verifying)
    assert not any(plan.token_writes or plan.length_writes for plan in verifying)
