"""One model after another in the same processes, through the public API."""

import pytest

from aserve import LLM, Workers

OPTIONS = dict(dtype="float32", max_num_seqs=2, max_num_batched_tokens=16, kv_cache_tokens=64)


def run(folder, **options):
    with LLM(folder, **OPTIONS, **options) as llm:
        reply = llm.generate([5, 6, 7], max_tokens=6, temperature=0, logprobs=0).result()
        return reply, llm.status()["ranks"]


@pytest.mark.lengthy
def test_compiled_and_eager_models_leave_nothing_for_each_other(checkpoint, monkeypatch, capfd):
    folder = checkpoint()
    fresh, _ = run(folder)
    monkeypatch.setenv("TORCH_LOGS", "dynamo")
    pids = set()
    with Workers(2) as pool:
        for compiled, stages in [(True, 2), (False, 2), (True, 1), (False, 1), (True, 2)]:
            reply, ranks = run(folder, pp=stages, compile=compiled, workers=pool, share_gpu=True)
            pids.update(rank["pid"] for rank in ranks)
            assert reply.token_ids == fresh.token_ids
            assert reply.logprobs == pytest.approx(fresh.logprobs, abs=1e-3)
            # Every compiled load traces afresh on each of its ranks, and no eager load does.
            calls = capfd.readouterr().err.count("done compiler function inductor")
            assert calls >= stages if compiled else calls == 0
    assert len(pids) == 2
