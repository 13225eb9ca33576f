"""`update_weights` on one rank in this process: what it accepts, and that it misses no tensor."""

import json
import os
import re
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from aserve.core.errors import StartupError
from aserve.core.messages import Load
from aserve.core.model_config import read_model_config
from aserve.layers import parallel_checkpoint
from aserve.llm.new_weights import find_weights
from tests.checkpoints import FAMILIES, HYBRIDS, MORE_FAMILIES, write_tokenizer
from tests.drafters.oracles import deepseek_mtp, dspark, eagle3
from tests.engine import Engine, Oracle
from tests.lora.adapters import PROMPTS, obey
from tests.models import int4_files
from tests.models.quantized import EXPERTS, SCHEMES, write_quantized
from tests.training.weights import trained, without

SLOW = os.environ.get("ASERVE_TEST_SLOW")
QUICK = "qwen3", "deepseek_v3", "gpt_oss", "nemotron_h"
slow = pytest.mark.skipif(not SLOW, reason="transformers' definition takes seconds to check")
TRANSFORMERS = pytest.param(dict(model_impl="transformers"), marks=slow)
LAST = "model.layers.3.mlp.down_proj.weight"


@pytest.fixture(autouse=True)
def small_reads(monkeypatch):
    """So that the threads read these small tensors, in several pieces each."""
    monkeypatch.setattr(parallel_checkpoint, "_SLICE", 4096)
    monkeypatch.setattr(parallel_checkpoint, "_STAGED", 20_000)


def replies(engine):
    engine.scheduler.forget_prefixes()
    return [(each.tokens, each.logprobs) for each in engine.generate(PROMPTS[:2], max_tokens=4)]


def check_update(base, new, **options):
    with Engine(new, **options) as engine:
        wanted = replies(engine)
    with Engine(base, **options) as engine:
        before = replies(engine)
        assert obey(engine, "check weights", folder=str(new)) == ""
        assert replies(engine) == before != wanted
        obey(engine, "update weights", folder=str(new))
        assert replies(engine) == wanted


@pytest.mark.parametrize("family", FAMILIES | MORE_FAMILIES | HYBRIDS if SLOW else QUICK)
def test_replies_are_a_fresh_engines_bit_for_bit(checkpoint, tmp_path, family):
    check_update(base := checkpoint(family), trained(base, tmp_path))


@pytest.mark.parametrize(
    "options", [dict(quantization="fp8"), dict(dtype="bfloat16"), TRANSFORMERS]
)
def test_new_weights_are_converted_as_at_start_up(checkpoint, tmp_path, options):
    check_update(base := checkpoint("llama", vocab_size=259), trained(base, tmp_path), **options)


@pytest.mark.parametrize("scheme", [*SCHEMES, *int4_files.SCHEMES] if SLOW else ["gptq ordered"])
def test_quantized_linears_and_experts(checkpoint, tmp_path, scheme):
    write = write_quantized if scheme in SCHEMES else int4_files.write_int4
    base, _ = write(checkpoint("qwen3_moe", **EXPERTS), tmp_path, scheme)
    check_update(base, trained(base, tmp_path / "new"))


@slow
def test_tensors_that_stay_in_transformers_modules_are_updated(tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(n_layer=2, n_embd=64, n_head=4, vocab_size=259, initializer_range=0.2)
    GPT2LMHeadModel(config).save_pretrained(base := tmp_path / "base")
    write_tokenizer(base)
    check_update(base, trained(base, tmp_path / "new"))


@pytest.mark.parametrize("kind", [deepseek_mtp, eagle3, dspark] if SLOW else [deepseek_mtp])
def test_a_drafter_outlives_an_update_and_a_restart(checkpoint, tmp_path, monkeypatch, kind):
    (folder := tmp_path / "drafter").mkdir()
    case = kind(checkpoint, folder)
    draft_layer = re.compile(r"model\.layers\.4\.")  # which a trainer would not save
    new = trained(
        case.target,
        tmp_path / "new",
        lambda tensors: {n: t for n, t in tensors.items() if not draft_layer.match(n)},
    )

    def tokens(engine):
        return [each.tokens for each in engine.generate(PROMPTS[:1])]

    with Engine(new) as engine:
        wanted = tokens(engine)
    with Engine(case.target, **case.options) as engine:
        obey(engine, "update weights", folder=str(new))
        assert tokens(engine) == wanted and engine.scheduler.counters().drafted_tokens
    monkeypatch.setattr("tests.engine.Load", partial(Load, weights=str(new)))
    with Engine(case.target, **case.options) as engine:
        assert tokens(engine) == wanted and engine.scheduler.counters().drafted_tokens


def test_a_layers_new_tensor_is_refused_and_a_value_head_is_not(checkpoint, tmp_path):
    path = trained(base := checkpoint(), tmp_path) / "model.safetensors"
    tensors, bias = load_file(path), LAST.replace("weight", "bias")
    with Engine(base) as engine:
        for name, refusal in ("v_head.summary.bias", "^$"), (bias, f"have {bias}, which"):
            save_file(tensors | {name: torch.ones(64)}, tmp_path / "next")
            (tmp_path / "next").replace(path)
            assert re.search(refusal, obey(engine, "check weights", folder=str(path.parent)))


def test_a_checkpoint_in_several_files_and_another_dtype(checkpoint, tmp_path):
    base = checkpoint("llama", vocab_size=259)
    Oracle(base, torch.bfloat16).model.save_pretrained(tmp_path, max_shard_size="100KB")
    assert find_weights(str(tmp_path), read_model_config(base)) == tmp_path
    check_update(base, tmp_path)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (without(LAST), f"lacks the tensor {LAST}"),
        (lambda tensors: tensors | {LAST: torch.ones(64, 8)}, rf"{LAST}.*\[64, 8\]"),
        (lambda tensors: tensors | {LAST: tensors[LAST].int()}, f"{LAST}.*int32"),
        (lambda tensors: tensors | {"lm_head.weight": torch.ones(320, 64)}, "tied"),
        (None, "cannot be read"),
    ],
)
def test_a_fault_in_the_last_tensor_is_found_before_any_changes(
    checkpoint, tmp_path, change, named
):
    base = checkpoint("qwen3")
    file = trained(base, tmp_path, change or dict) / "model.safetensors"
    if change is None:
        os.truncate(file, file.stat().st_size - 1)
    with Engine(base) as engine:
        before = replies(engine)
        assert re.search(named, obey(engine, "check weights", folder=str(tmp_path)))
        assert replies(engine) == before


PUBLISHED = dict(rope_parameters=None, rope_theta=1e4, head_dim=None, torch_dtype="bfloat16")
LINEAR = dict(rope_type="linear", factor=2.0, rope_theta=1e4)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        (dict(use_cache=False, pad_token_id=0, eos_token_id=[2, 3], attention_dropout=0.1), None),
        (dict(num_hidden_layers=5), "num_hidden_layers is 5, not 4"),
        (dict(rms_norm_eps=0.1), "rms_norm_eps"),
        (dict(rope_parameters=dict(rope_theta=5e5)), "rope_theta is 500000.0"),
        (dict(rope_parameters=LINEAR), "rope_type is linear"),
        (dict(model_type="mistral"), "model_type"),
        (dict(quantization_config=dict(quant_method="fp8")), "quantization is FP8, not none"),
    ],
)
def test_a_config_may_be_spelled_anew_but_not_changed(checkpoint, tmp_path, changes, named):
    written = json.loads((checkpoint("llama") / "config.json").read_text())
    (path := tmp_path / "config.json").write_text(json.dumps(written | PUBLISHED))
    served = read_model_config(tmp_path)
    path.write_text(json.dumps(written | changes))
    if named is None:
        assert find_weights(str(tmp_path), served) == tmp_path
    else:
        with pytest.raises(StartupError, match=named):
            find_weights(str(tmp_path), served)


def test_the_setting_in_which_two_quantizations_differ_is_named(checkpoint, tmp_path):
    written = json.loads((checkpoint("llama") / "config.json").read_text())
    written["quantization_config"] = dict(int4_files.AWQ)
    (path := tmp_path / "config.json").write_text(json.dumps(written))
    served = read_model_config(tmp_path)
    written["quantization_config"]["group_size"] = 32
    path.write_text(json.dumps(written))
    with pytest.raises(StartupError, match=r"group_sizes is \(32,\), not \(64,\)"):
        find_weights(str(tmp_path), served)
