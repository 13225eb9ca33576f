"""Layers with a sliding window free their pages, and nothing that a request gets changes."""

import json
import math
import random
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aserve.core.cache_layout import PagedSpec, lay_out_cache
from aserve.runner import runner
from tests.engine import Engine, Oracle

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
THREE_TO_ONE = ["sliding_attention"] * 3 + ["full_attention"]


def windowed(checkpoint, window, **config):
    return checkpoint("qwen2", sliding_window=window, layer_types=THREE_TO_ONE, **config)


def random_prompt(length, seed):
    return random.Random(seed).choices(range(3, 259), k=length)


def test_the_same_memory_holds_three_times_the_tokens(checkpoint, monkeypatch):
    window, requests = 256, 6
    context = 16 * window
    token_bytes = 4 * 2 * 2 * 16 * 4  # layers, keys and values, KV heads, head size, float32
    monkeypatch.setattr(runner, "free_host_memory", lambda: 2 * (2 * context + 16) * token_bytes)
    options = dict(max_num_seqs=requests, max_num_batched_tokens=128)
    sizes = dict(max_position_embeddings=context)
    with Engine(checkpoint("qwen2", use_sliding_window=False, **sizes), **options) as engine:
        assert engine.capacity.cache_tokens == 2 * context
    with Engine(windowed(checkpoint, window, **sizes), **options) as engine:
        assert engine.capacity.cache_tokens >= 3 * 2 * context
        # The last to arrive is prefilled before the first has finished, so all are held at once.
        prompts = [random_prompt(context - 200, seed) for seed in range(requests)]
        replies = engine.generate(prompts, max_tokens=200)
        counters = engine.scheduler.counters()
    assert max(len(plan.sampled) for plan in engine.plans) == requests
    assert [len(reply.tokens) for reply in replies] == [200] * requests
    assert (counters.preemptions, counters.free_pages) == (0, engine.capacity.pages)


@pytest.mark.parametrize("device", DEVICES)
def test_prefix_hits_preemption_and_chunks_give_transformers_tokens(checkpoint, device):
    page = {"cpu": 16, "cuda": 128}[device]
    folder = windowed(checkpoint, page + 5, max_position_embeddings=32 * page)
    first = random_prompt(16 * page, 0)
    later = [first[: 12 * page] + random_prompt(page, 1), random_prompt(5 * page - 3, 2), first]
    options = dict(kv_cache_tokens=22 * page, max_num_batched_tokens=page + 3, max_num_seqs=3)
    with Engine(folder, device=device, **options) as engine:
        assert engine.capacity.pages < 3 * 22  # four full layers would take 4 * 22
        replies = engine.generate([first], max_tokens=4)
        replies += engine.generate([first + replies[0].tokens], max_tokens=4)
        assert replies[1].cached == 16 * page
        prompts = [first, first + replies[0].tokens, *later]
        replies += engine.generate(later, max_tokens=5 * page)
        assert engine.scheduler.counters().preemptions
    oracle = Oracle(folder)
    for prompt, reply in zip(prompts, replies, strict=True):
        oracle.check_greedy(prompt, reply)


def test_a_mistral_follows_its_layer_types(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("mistral"), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | dict(layer_types=THREE_TO_ONE)))
    prompt = random_prompt(100, 0)
    with Engine(folder) as engine:
        assert engine.capacity.windows == (24, 24, 24, None)
        Oracle(folder).check_greedy(prompt, *engine.generate([prompt]))


def test_four_equal_prompts_in_one_step_are_computed_once(checkpoint):
    folder, prompt = windowed(checkpoint, 64), random_prompt(1000, 0)
    with Engine(folder, max_num_batched_tokens=4096) as engine:
        replies = engine.generate([prompt] * 4)
    assert len(engine.plans[0].admissions) == 4 and sum(engine.plans[0].counts) == 1024
    oracle = Oracle(folder)
    for reply in replies:
        oracle.check_greedy(prompt, reply)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.lists(st.sampled_from([None, 8, 99]), min_size=1), min_size=1, max_size=4))
def test_every_layer_has_a_place_of_its_own_in_a_group_like_it(windows):
    specs = [[PagedSpec("gqa", (2, 3), window) for window in stage] for stage in windows]
    layouts = [lay_out_cache(specs, stage, 100) for stage in range(len(specs))]
    for own, layout in zip(specs, layouts, strict=True):
        assert layout.groups == layouts[0].groups
        assert [layout.groups[group] for group, _ in layout.places] == own
        assert len({*layout.places}) == len(own)
        assert layout.numbers_per_slot <= len(own) * math.prod(own[0].slot)


def test_narrow_slots_are_packed_and_all_ranks_form_the_same_groups():
    def gemma_4(local_heads, global_heads):
        local, whole = (2, local_heads, 256), (2, global_heads, 512)
        return [([PagedSpec("gqa", local, 1024)] * 5 + [PagedSpec("gqa", whole, None)]) * 5]

    layout = lay_out_cache(gemma_4(8, 2), 0, 10**5)
    # A long context takes a page of the one full group: 6 layers' room, for 5 layers.
    assert layout.windows.count(None) == 1 and layout.numbers_per_slot == 6 * 2 * 2 * 512
    uneven = lay_out_cache(gemma_4(2, 1), 0, 10**5, agreed=gemma_4(3, 1))
    assert uneven.places == lay_out_cache(gemma_4(3, 1), 0, 10**5).places
