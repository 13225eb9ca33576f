"""New ranks rebuild recurrent states and windows from a reply's tokens, and the reply goes on."""

import psutil
import pytest

from aserve import LLM
from tests.engine import Oracle
from tests.models.test_transformers import random_prompts

TOKENS = 120


@pytest.mark.parametrize(
    ("family", "options"),
    [("nemotron_h", dict(speculative="ngram")), ("qwen3_5_text", {}), ("gpt_oss", {})],
)
def test_a_killed_rank_changes_no_reply(checkpoint, family, options):
    folder, prompts = checkpoint(family, vocab_size=259), random_prompts(50, 7)
    sampling = dict(max_tokens=TOKENS, ignore_eos=True, logprobs=0, seed=1)
    sizes = dict(max_num_seqs=16, max_num_batched_tokens=32, kv_cache_tokens=1024)
    with LLM(folder, device="cpu", dtype="float32", **sizes, **options) as llm:

        def submit():
            return [llm.generate(p, temperature=t, **sampling) for t, p in enumerate(prompts)]

        expected = [stream.result().token_ids for stream in submit()]
        victim, streams = psutil.Process(llm.status()["ranks"][-1]["pid"]), submit()
        for index, _ in enumerate(streams[0]):
            if index == 20:  # past the window, and past a snapshot of the state
                victim.kill()
                assert llm.status()["generated_tokens"] < 4 * TOKENS - 20
        replies = [stream.result() for stream in streams]
        assert llm.status()["restarts"] == 1
    assert [reply.token_ids for reply in replies] == expected
    oracle = Oracle(folder)
    for prompt, reply in zip(prompts, replies, strict=True):
        wanted = oracle.scores(prompt + reply.token_ids)[len(prompt) - 1 :]
        assert reply.logprobs == pytest.approx(wanted.tolist(), abs=1e-3)
