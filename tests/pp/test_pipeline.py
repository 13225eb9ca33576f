"""Real models over several ranks, through the public API, against one rank and transformers."""

import asyncio
import random

import pytest
import torch

from aserve import LLM, StartupError
from tests.engine import Oracle

SAMPLINGS = [
    dict(temperature=0),
    dict(temperature=0, logprobs=3, prompt_logprobs=1),
    dict(temperature=1, seed=5, top_k=20, top_p=0.9, min_p=0.01),
    dict(temperature=0.8, seed=6, repetition_penalty=1.3, presence_penalty=1, frequency_penalty=1),
    dict(temperature=0, logit_bias={7: 100}, stop_token_ids=[7], min_tokens=9),
    dict(temperature=1, seed=7, response_format={"type": "json_object"}),
]
TIGHT = dict(kv_cache_tokens=256, max_num_batched_tokens=32)  # so that it chunks and preempts


def prompts(count):
    rng = random.Random(0)
    shared = rng.choices(range(3, 259), k=40)
    return [
        shared[: rng.choice([0, 40])] + rng.choices(range(3, 259), k=rng.randint(1, 30))
        for _ in range(count)
    ]


async def under_load(llm):
    """Each way of sampling, twice, among requests that are aborted in mid-reply."""

    async def leave_early(prompt, after):
        stream = llm.generate(prompt, max_tokens=150, ignore_eos=True)
        async for _ in stream:
            if (after := after - 1) < 0:
                stream.abort()

    requests = []
    for index, prompt in enumerate(prompts(12)):
        requests.append(
            llm.generate(prompt, max_tokens=60, **{"logprobs": 0} | SAMPLINGS[index % 6])
        )
        requests.append(leave_early(prompt[::-1], index))
    return (await asyncio.gather(*requests))[::2]


@pytest.fixture(scope="module")
def alone(pool, checkpoint):
    with LLM(checkpoint("qwen2"), device="cpu", dtype="float32", workers=pool) as llm:
        return asyncio.run(under_load(llm))


@pytest.mark.parametrize("stages", [2, 3, 4])
def test_stages_give_the_replies_of_one_rank(pool, checkpoint, alone, stages):
    options = dict(pp=stages, device="cpu", dtype="float32", workers=pool, **TIGHT)
    with LLM(checkpoint("qwen2"), **options) as llm:
        replies = asyncio.run(under_load(llm))
        status = llm.status()
    assert status["preemptions"] and status["cached_tokens"]
    assert [rank["path"]["activations"] for rank in status["ranks"]] == ["gloo"] * stages
    assert [layer for rank in status["ranks"] for layer in range(*rank["layers"])] == [0, 1, 2, 3]
    for reply, expected in zip(replies, alone, strict=True):
        assert (reply.token_ids, reply.finish_reason) == (
            expected.token_ids,
            expected.finish_reason,
        )
        assert reply.logprobs == pytest.approx(expected.logprobs, abs=1e-3)
        assert reply.prompt_logprobs == pytest.approx(expected.prompt_logprobs, abs=1e-3)
        assert list(map(set, reply.top_logprobs or [])) == list(
            map(set, expected.top_logprobs or [])
        )


@pytest.mark.parametrize(("tp", "pp"), [(2, 1), (2, 2)])
def test_closing_with_requests_open_keeps_the_ranks(pool, checkpoint, caplog, tp, pp):
    pids = set()
    for _ in range(2):
        with LLM(checkpoint(), tp=tp, pp=pp, device="cpu", workers=pool) as llm:
            pids.update(rank["pid"] for rank in llm.status()["ranks"])
            streams = [llm.generate(p, max_tokens=150, ignore_eos=True) for p in prompts(4)]
            llm.generate([5], max_tokens=2).result()
            streams.append(llm.generate([6]))
    assert len(pids) == tp * pp
    assert not [record for record in caplog.records if record.name.startswith("aserve.workers")]


def errors(llm, oracle):
    """How far the logprob of each token of some replies is from transformers' in float32."""
    asked = prompts(8)
    streams = [
        llm.generate(p, max_tokens=12, temperature=0, logprobs=0, ignore_eos=True) for p in asked
    ]
    differences = []
    for prompt, stream in zip(asked, streams, strict=True):
        reply = stream.result()
        expected = oracle.scores(prompt + reply.token_ids)[len(prompt) - 1 :]
        differences.append((torch.tensor(reply.logprobs) - expected).abs())
    return torch.cat(differences)


def test_the_last_stage_finds_a_head_that_is_tied_to_the_embedding(pool, checkpoint):
    folder = checkpoint("qwen3")
    assert b"lm_head" not in (folder / "model.safetensors").read_bytes()
    with LLM(folder, pp=2, device="cpu", dtype="float32", workers=pool) as llm:
        assert errors(llm, Oracle(folder)).max() < 1e-3


@pytest.mark.gpu
def test_ranks_that_share_a_gpu_stay_within_the_error_of_one(pool, checkpoint):
    folder = checkpoint("llama", hidden_size=256, head_dim=64, initializer_range=0.06)
    oracle, found = Oracle(folder), {}
    options = dict(device="cuda", dtype="bfloat16", share_gpu=True, workers=pool, **TIGHT)
    for stages in (1, 2, 3):
        with LLM(folder, pp=stages, max_num_seqs=8, **options) as llm:
            found[stages] = errors(llm, oracle)
            paths = [rank["path"] for rank in llm.status()["ranks"]]
        assert all(int(path["graphs"]) > 0 for path in paths)
        assert stages == 1 or [path["activations"] for path in paths] == ["nccl"] * stages
        assert found[stages].max() <= 2 * found[1].max()
        assert found[stages].mean() <= 2 * found[1].mean()


@pytest.mark.gpu
def test_more_ranks_than_gpus_is_an_error(pool, checkpoint):
    if torch.cuda.device_count() >= 4:
        pytest.skip("every rank has a GPU")
    with pytest.raises(StartupError, match="share_gpu"), LLM(checkpoint(), pp=4, workers=pool):
        pass
