"""A prompt is cut smaller while other requests decode, so that their streams stay smooth."""

import json

import pytest

from aserve.bench.shapes import CONFIGS
from aserve.core.capacity import Capacity
from aserve.core.messages import Submit
from aserve.core.model_config import read_model_config
from aserve.core.options import Options
from aserve.core.sampling import Sampling
from aserve.models.sharded import ShardedModel
from aserve.runner.step_bound import mixed_step_tokens
from aserve.sched.scheduler import Scheduler
from tests.sched.test_simulation import Device


def prompt_chunks(decodes):
    """The pieces of a prompt of 100 tokens that arrives while so many requests decode."""
    sizes = dict(rows=32, max_model_len=128, pages=2000, page_size=4)
    capacity = Capacity(step_tokens=64, mixed_step_tokens=24, **sizes)
    scheduler, device, chunks = Scheduler(capacity), Device(capacity, 1), []
    for number in range(decodes):
        scheduler.submit(Submit(number, [1], 1, Sampling(max_tokens=50)))
    if decodes:
        scheduler.retire(device.run(scheduler.plan()))
    scheduler.submit(Submit(decodes, [0] * 100, 100, Sampling(max_tokens=1)))
    while sum(chunks) < 100:
        scheduler.retire(device.run(plan := scheduler.plan()))
        assert plan.counts[:-1] == [1] * decodes
        chunks.append(plan.counts[-1])
    return chunks


def test_only_a_step_with_decodes_is_bounded():
    assert prompt_chunks(0) == [64, 36]
    assert prompt_chunks(4) == [20] * 5


def test_many_decodes_do_not_starve_a_prompt():
    assert prompt_chunks(30) == [12] * 8 + [4]


@pytest.mark.parametrize(
    ("shape", "options", "fp8", "tokens"),
    [
        ("dense-8b", {}, False, 1536),
        ("dense-8b", dict(pp=2), False, 1536),  # a token passes through both stages
        ("dense-8b", dict(tp=2), False, 3072),
        ("dense-8b", {}, True, 3072),
        ("moe-16b", {}, False, 7168),  # its experts would be read for too few tokens each
    ],
)
def test_the_bound_follows_from_the_model(tmp_path, shape, options, fp8, tokens):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS[shape]))
    sharded = ShardedModel(read_model_config(tmp_path), Options(**options), 0)
    assert mixed_step_tokens(sharded, fp8=fp8) == tokens
