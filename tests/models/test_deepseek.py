"""What is particular to DeepSeek V3.2 and V4. The tests of all families cover them too."""

import json
import math
import shutil
from itertools import product

import pytest
import torch
from safetensors.torch import load_file, save_file

from aserve import StartupError
from aserve.bench import deepseek_v4
from aserve.bench.checkpoints import _bytes, write_checkpoint
from aserve.bench.shapes import CONFIGS
from aserve.core.model_config import read_model_config
from aserve.core.options import Options
from aserve.kernels.suite import triton_kernels
from aserve.models.sharded import ShardedModel
from aserve.runner import executor, runner
from tests.engine import Engine, Oracle
from tests.models.test_families import check_on_ranks
from tests.models.test_hybrids import COIN, PAGES, check_logprobs
from tests.models.test_quantization import scores
from tests.models.test_transformers import DEVICES, random_prompts
from tests.runner.test_interpreted import padded_shapes

BOTH = ["deepseek_v32", "deepseek_v4"]
LAYOUTS = [dict(pp=4), dict(tp=3, shard_all_unprocessed=True)]
FLASH = CONFIGS["sparse-114b"]
SMALL_FLASH = FLASH | dict(
    num_hidden_layers=4,
    hidden_size=128,
    vocab_size=301,
    num_attention_heads=4,
    head_dim=128,
    q_lora_rank=128,
    o_groups=2,
    o_lora_rank=128,
    index_topk=8,
    moe_intermediate_size=128,
    n_routed_experts=8,
    max_position_embeddings=1024,
    rope_scaling=dict(type="yarn", original_max_position_embeddings=64, factor=16.0),
)


def reconfigured(source, folder, **changes):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    written = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps(written))
    return folder


@pytest.mark.parametrize("family", BOTH)
def test_the_tests_prompts_are_long_enough_for_the_indexer_to_matter(checkpoint, tmp_path, family):
    (prompt,), folder = random_prompts(48), checkpoint(family)
    dense = reconfigured(folder, tmp_path, index_topk=48)
    (got, _), wanted = scores(dense, prompt), Oracle(dense).scores(prompt)
    assert (got - wanted).abs().max() < 1e-3
    assert (got - Oracle(folder).scores(prompt))[30:].abs().median() > 0.02


@pytest.mark.parametrize("device", DEVICES)
def test_v4_with_the_makers_ratios_and_window(checkpoint, device):
    """Entries of 128 tokens end in the prompt's second chunk, and in the reply."""
    folder = checkpoint("deepseek_v4", compress_rates=None, sliding_window=128, num_hidden_layers=2)
    (prompt,), oracle = random_prompts(250), Oracle(folder)
    options = dict(kv_cache_tokens=1024, max_num_batched_tokens=100, max_num_seqs=2)
    with Engine(folder, device=device, **options) as engine:
        assert engine.capacity.page_size == 128
        (reply,) = engine.generate([prompt])
        (later,) = engine.generate([turn := prompt + reply.tokens + [9]], max_tokens=2)
        assert engine.scheduler.counters().free_pages == engine.capacity.pages
    assert later.cached == 256
    oracle.check_greedy(prompt, reply)
    oracle.check_greedy(turn, later)


@pytest.mark.parametrize("device", DEVICES)
def test_rejected_drafts_leave_no_trace_in_compressed_entries(checkpoint, device):
    folder, length = checkpoint("deepseek_v4"), PAGES[device] + 60
    options = dict(device=device, speculative="ngram", kv_cache_tokens=1024, max_num_seqs=16)
    with Engine(folder, **options) as engine:
        (reply,) = engine.generate([[7, 8]], max_tokens=length, **COIN)
        drafts, accepted = sum(plan.drafts for plan in engine.plans), length - len(engine.plans)
        (later,) = engine.generate([turn := [7, 8, *reply.tokens, 9]], max_tokens=2)
    assert accepted > 5 and drafts - accepted > 20 and later.cached
    check_logprobs(Oracle(folder), [7, 8], reply)
    Oracle(folder).check_greedy(turn, later)


@pytest.mark.parametrize("device", DEVICES)
def test_a_large_step_and_equal_prompts_in_it(checkpoint, device):
    """Its last experts take only the sampled tokens, and choose by those tokens' ids."""
    folder, (first, second) = checkpoint("deepseek_v4"), random_prompts(300, 220)
    prompts = [first, [*first[:260], 5], second]
    options = dict(kv_cache_tokens=2048, max_num_seqs=4, max_num_batched_tokens=1024)
    with Engine(folder, device=device, **options) as engine:
        replies = engine.generate(prompts, max_tokens=2)
    assert sum(engine.plans[0].counts) == 525 and replies[1].cached == 256
    for prompt, reply in zip(prompts, replies, strict=True):
        Oracle(folder).check_greedy(prompt, reply)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU tests run all this for real")
@pytest.mark.parametrize("family", BOTH)
@pytest.mark.lengthy
def test_padded_steps_through_the_triton_kernels(checkpoint, monkeypatch, family):
    sizes = dict(num_hidden_layers=2, index_topk=3, n_routed_experts=6, num_experts_per_tok=2)
    folder, prompts = checkpoint(family, **sizes), random_prompts(15, 1)
    monkeypatch.setattr(runner, "choose_kernels", lambda *_, **__: triton_kernels())
    monkeypatch.setattr(executor, "Shapes", padded_shapes)
    with Engine(folder, kv_cache_tokens=128, max_num_seqs=4, max_num_batched_tokens=20) as engine:
        assert engine.runner.path["kernels"] == "triton"
        replies = engine.generate([*prompts, [4]], max_tokens=2)
    for prompt, reply in zip(prompts, replies, strict=False):
        Oracle(folder).check_greedy(prompt, reply)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", BOTH)
@pytest.mark.lengthy
def test_compiled(checkpoint, family, device):
    folder, (prompt,) = checkpoint(family, num_hidden_layers=1), random_prompts(30)
    options = dict(kv_cache_tokens=256, max_num_seqs=2, max_num_batched_tokens=32)
    with Engine(folder, device=device, compile=True, **options) as engine:
        Oracle(folder).check_greedy(prompt, *engine.generate([prompt], max_tokens=3))


def test_several_ranks(pool, checkpoint):
    """Under tp=3, V4 has more ranks than groups of heads."""
    for family, layout in product(BOTH, LAYOUTS):
        folder = checkpoint(family, vocab_size=259)
        check_on_ranks(folder, Oracle(folder), workers=pool, **layout)


def test_the_makers_names_and_formats(tmp_path):
    """transformers reads the same folder, and dequantizes it."""
    write_checkpoint(SMALL_FLASH, tmp_path / "makers")
    (prompt,) = random_prompts(140)
    exact = Oracle(tmp_path / "makers").scores(prompt)
    got, path = scores(tmp_path / "makers", prompt)
    assert path["weights"] == "block fp8, mxfp4" and (got - exact).abs().median() < 0.02
    weights_only = dict(quant_method="modelopt", quant_algo="FP8_PB_WO")
    folder = reconfigured(tmp_path / "makers", tmp_path / "exact", quantization_config=weights_only)
    assert (scores(folder, prompt)[0] - exact).abs().max() < 1e-3


def test_flash_at_full_size_reads_every_tensor_and_caches_7_kib_a_token(tmp_path):
    config = FLASH | dict(num_hidden_layers=43)
    (tmp_path / "config.json").write_text(json.dumps(config))
    sharded = ShardedModel(read_model_config(tmp_path), Options(), 0)
    stored = {n: s for group in deepseek_v4.tensor_groups(config) for n, s in group.items()}
    unpacked = {
        sharded.model.declared_name(name): math.prod(shape) * (1 + (".experts." in name))
        for name, shape in stored.items()
        if not name.endswith(".scale")
    }
    assert {weight.name: weight.shard.numel for weight in sharded.model.weights()} == unpacked
    assert sum(unpacked.values()) == pytest.approx(284e9, rel=0.005)  # as its makers give it
    layout = sharded.cache_layout
    assert layout.windows.count(None) == 1 and 2 * layout.numbers_per_slot <= 7 << 10
    cut = [each for group in deepseek_v4.tensor_groups(FLASH) for each in group.items()]
    assert round(sum(_bytes(*each) for each in cut) / 1e9) == 63


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (dict(o_groups=3), "o_groups=3 does not divide 4"),
        (dict(layer_types=None, compress_ratios=[4, 8, 4, 4]), "compress_ratios"),
        (dict(layer_types=None, compress_ratios=[4]), "compress_ratios names 1 of 4 layers"),
        (dict(scoring_func="softmax"), "scoring_func"),
        (dict(partial_rotary_factor=0.75), "24 numbers of each head cannot be rotated"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(checkpoint, tmp_path, change, why):
    with pytest.raises(StartupError, match=why):
        Engine(reconfigured(checkpoint("deepseek_v4"), tmp_path, **change))


def test_a_table_that_names_a_missing_expert_is_refused(checkpoint, tmp_path):
    file = reconfigured(checkpoint("deepseek_v4"), tmp_path) / "model.safetensors"
    tensors = load_file(file)
    tensors["model.layers.0.ffn.gate.tid2eid"][5, 0] = 8
    save_file(tensors, file)
    with pytest.raises(StartupError, match="tid2eid names experts outside the 8"):
        Engine(tmp_path)
