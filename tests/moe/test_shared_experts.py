"""Data-parallel groups that share their experts, over real ranks."""

import pytest

from aserve import Workers
from tests.engine import Oracle, Reply
from tests.models.test_transformers import random_prompts
from tests.workers.harness import real_load, serving

SMALL = dict(max_num_batched_tokens=32, max_num_seqs=4, kv_cache_tokens=512)


@pytest.fixture(scope="module")
def pool():
    with Workers(4) as workers:
        yield workers


async def check(client, oracle):
    """The last group works alone, and then all have batches of different sizes and kinds."""
    dp = client.groups
    prompts = iter(random_prompts(40, 3, 70, 9, 21))
    for groups in [dp - 1], [0, dp - 1, 0, 1]:
        asked = [(prompt := next(prompts), client.submit(prompt, 5, group=g)) for g in groups]
        await client.until(lambda asked=asked: all(id in client.ended for _, id in asked))
        for prompt, id in asked:
            oracle.check_greedy(prompt, Reply(client.tokens[id], client.logprobs[id]))
    await client.all_pages_return()
    return [rank.path for rank in client.deployment.ready.ranks]


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        pytest.param("deepseek_v3", dict(dp=2, ep=2), id="dp"),
        pytest.param("deepseek_v3", dict(dp=2, tp=2, ep=4), id="tp"),
        pytest.param("deepseek_v3", dict(dp=2, pp=2, ep=2), id="pp"),
        pytest.param("granitemoe", dict(dp=4, ep=4, speculative="ngram"), id="drafts"),
        pytest.param("nemotron_h", dict(dp=2, pp=2, ep=2), id="a stage with no experts"),
    ],
)
async def test_every_layout_gives_the_tokens_of_transformers(pool, checkpoint, family, layout):
    folder = checkpoint(family, vocab_size=259)
    async with serving(real_load(folder, **layout, **SMALL), pool) as client:
        for path in await check(client, Oracle(folder)):
            assert path["dispatch"].startswith("all-to-all of variable size")
