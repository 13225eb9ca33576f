import json
import os
import shutil
from pathlib import Path
from pydoc_data.topics import topics
from unittest.mock import Mock

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from aserve import StartupError
from aserve.core.model_config import read_model_config
from aserve.core.options import Options
from aserve.models.sharded import ShardedModel
from aserve.runner.device import check_capability
from tests.engine import Engine, Oracle
from tests.models.quantized import EXPERTS, SCHEMES, SIZES, compressed_tensors, write_quantized
from tests.models.test_transformers import DEVICES, random_prompts

WITH_ACTIVATIONS = ["deepseek", "modelopt fp8", "compressed fp8"]
SMALL = dict(kv_cache_tokens=512, max_num_seqs=2, max_num_batched_tokens=256)


def scores(folder, prompt, **options):
    with Engine(folder, **SMALL | options) as engine:
        (reply,) = engine.generate([prompt], max_tokens=1, prompt_logprobs=0)
        return torch.tensor(reply.prompt_logprobs), engine.runner.path


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_checkpoint_matches_its_dequantized_twin(checkpoint, tmp_path, scheme, device):
    narrow, wide = write_quantized(checkpoint("deepseek_v3", **EXPERTS), tmp_path, scheme)
    (prompt,) = random_prompts(140)
    got, path = scores(narrow, prompt, device=device)
    assert path["weights"] == SCHEMES[scheme][2]
    error = (got - Oracle(wide).scores(prompt)).abs()
    if scheme in WITH_ACTIVATIONS:  # of which the twin knows nothing
        assert 1e-3 < error.median() < 0.08
    else:
        assert error.max() < 1e-3


def test_modelopt_may_mix_its_formats(checkpoint, tmp_path):
    source = checkpoint("qwen2", **SIZES)
    first = write_quantized(source, tmp_path / "a", "modelopt nvfp4", "self_attn")
    second = write_quantized(first[1], tmp_path / "b", "modelopt block", "mlp")
    nvfp4, fp8 = (load_file(each[0] / "model.safetensors") for each in (first, second))
    mixed = fp8 | {name: tensor for name, tensor in nvfp4.items() if "mlp" in name}
    save_file(mixed, tmp_path / "mixed")
    shutil.move(tmp_path / "mixed", first[0] / "model.safetensors")
    layers = dict(
        mlp=dict(quant_algo="NVFP4", group_size=16), attention=dict(quant_algo="FP8_PB_WO")
    )
    config = dict(quantization=dict(quant_algo="MIXED_PRECISION", quantized_layers=layers))
    (first[0] / "hf_quant_config.json").write_text(json.dumps(config))
    (prompt,) = random_prompts(30)
    got, path = scores(first[0], prompt)
    assert path["weights"] == "block fp8, nvfp4"
    assert (got - Oracle(second[1]).scores(prompt)).abs().max() < 1e-3


def test_a_linear_left_out_widens_those_fused_with_it(checkpoint, tmp_path):
    folders = write_quantized(checkpoint("qwen2", **SIZES), tmp_path, "modelopt nvfp4", "k_proj")
    (prompt,) = random_prompts(30)
    got, path = scores(folders[0], prompt)
    assert path["weights"] == "nvfp4, plain"
    assert (got - Oracle(folders[1]).scores(prompt)).abs().max() < 1e-3


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["qwen2", "granitemoe", "deepseek_v2"])
def test_fp8_at_load_and_in_the_cache(checkpoint, family, device):
    folder, (prompt,) = checkpoint(family, initializer_range=0.08), random_prompts(140)
    exact = Oracle(folder).scores(prompt)
    options = dict(device=device, dtype="bfloat16" if device == "cuda" else "float32")
    got, path = scores(folder, prompt, quantization="fp8", kv_cache_dtype="fp8", **options)
    assert (path["weights"], path["cache"]) == ("fp8", "float8_e4m3fn")
    assert 1e-3 < (got - exact).abs().mean() < 0.15 * exact.std()


@pytest.mark.gpu
def test_fp8_decodes_err_no_more_than_a_prefill(checkpoint):
    """Each size of a decode step has GEMMs of its own, and a large step has those of cuBLAS."""
    large = os.environ.get("ASERVE_TEST_LARGE")
    folder = Path(large) if large else checkpoint("qwen3", **SIZES)
    oracle = Oracle(folder, device="cuda")
    options = dict(dtype="bfloat16", quantization="fp8", max_num_batched_tokens=1024)
    with Engine(folder, device="cuda", kv_cache_tokens=40960, max_num_seqs=136, **options) as e:
        for streams in 1, 12, 40, 136:
            prompts, count = random_prompts(*[4] * streams), max(600 // streams, 8)
            replies = e.generate(prompts, max_tokens=count, temperature=1.0)
            assert max(len(plan.rows) for plan in e.plans) == streams
            sequences = [p + reply.tokens for p, reply in zip(prompts, replies, strict=True)]
            again = e.generate(sequences, max_tokens=1, prompt_logprobs=0)
            exact = torch.stack([oracle.scores(tokens)[-count:] for tokens in sequences])
            decoded = torch.tensor([reply.logprobs for reply in replies])
            prefilled = torch.tensor([reply.prompt_logprobs[-count:] for reply in again])
            ours, theirs = (decoded - exact).abs().mean(), (prefilled - exact).abs().mean()
            print(f"{streams} streams: decodes {ours:.4f}, prefill {theirs:.4f}")
            assert ours <= 1.2 * theirs


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.lengthy
def test_perplexity_rises_under_three_percent(smollm, device):
    text = " ".join(topics["execmodel"].split())
    prompt = Tokenizer.from_file(str(smollm / "tokenizer.json")).encode(text).ids[:1500]
    options = dict(device=device, kv_cache_tokens=2048, max_num_batched_tokens=2048)
    options["dtype"] = "bfloat16" if device == "cuda" else "float32"
    plain, _ = scores(smollm, prompt, **options)
    narrow, _ = scores(smollm, prompt, quantization="fp8", kv_cache_dtype="fp8", **options)
    rise = (plain.mean() - narrow.mean()).exp() - 1
    print(f"perplexity {(-plain.mean()).exp():.3f}, and {rise:.2%} more")
    assert rise != 0 and rise < 0.03


@pytest.mark.parametrize(("scheme", "share"), [("deepseek", 0.52), ("modelopt nvfp4", 0.3)])
def test_weights_stay_narrow(checkpoint, tmp_path, scheme, share):
    sizes = []
    for folder in write_quantized(checkpoint("llama", head_dim=64, **SIZES), tmp_path, scheme):
        with Engine(folder, dtype="bfloat16", **SMALL) as engine:
            sizes.append(engine.runner._loader.bytes_by_format.total())
    assert sizes[0] <= share * sizes[1]


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (dict(quant_method="bitsandbytes", load_in_4bit=True), "bitsandbytes"),
        (dict(quant_method="modelopt", quant_algo="MXFP8"), "ModelOpt's MXFP8"),
        (dict(quant_algo="NVFP4", group_size=32), "NVFP4 in groups of 32"),
        (
            compressed_tensors(8, "channel", True)
            | dict(sparsity_config=dict(format="sparse-24-bitmask")),
            "sparse-24-bitmask",
        ),
        (dict(quant_method="fp8", weight_block_size=[1, 32]), r"blocks of \[1, 32\]"),
        (compressed_tensors(4, "group", False, group_size=32), "float4 by group of 32"),
    ],
)
def test_an_unknown_scheme_is_refused_by_name(checkpoint, tmp_path, config, named):
    written = json.loads((checkpoint() / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(written | {"quantization_config": config}))
    with pytest.raises(StartupError, match=named):
        read_model_config(tmp_path)


@pytest.mark.parametrize(
    ("config", "own_file", "name"),
    [
        (dict(quantization_config=dict(quant_algo="NVFP4")), None, "ModelOpt NVFP4"),
        (dict(quantization_config=SCHEMES["deepseek"][0]), "NVFP4", "ModelOpt NVFP4"),
        (dict(compression_config=SCHEMES["compressed fp8"][0]), None, "compressed-tensors FP8"),
        (dict(quantization_config=dict(quant_algo=None, kv_cache_quant_algo="FP8")), None, None),
    ],
    ids=["no method", "a stale config", "the older key", "only the cache"],
)
def test_configs_as_they_are_published(checkpoint, tmp_path, config, own_file, name):
    written = json.loads((checkpoint() / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(written | config))
    if own_file:
        own = dict(quantization=dict(quant_algo=own_file, group_size=16))
        (tmp_path / "hf_quant_config.json").write_text(json.dumps(own))
    assert getattr(read_model_config(tmp_path).quantization, "name", None) == name


def test_scales_by_output_are_not_taken_for_as_many_blocks(checkpoint, tmp_path):
    source = checkpoint(hidden_size=128, intermediate_size=128 * 128, num_hidden_layers=1)
    narrow, wide = write_quantized(source, tmp_path, "compressed fp8 weights")
    config = json.loads((narrow / "config.json").read_text())
    blocks = compressed_tensors(8, "block", False, block_structure=[128, 128])["config_groups"]
    config["quantization_config"]["config_groups"]["group_1"] = blocks["group_0"]
    (narrow / "config.json").write_text(json.dumps(config))
    (prompt,) = random_prompts(20)
    assert (scores(narrow, prompt)[0] - Oracle(wide).scores(prompt)).abs().max() < 1e-3


@pytest.mark.parametrize("family", ["granitemoe", "mixtral", "qwen3_moe"])
def test_each_familys_experts_load_quantized_from_a_file_opened_once(
    checkpoint, tmp_path, monkeypatch, family
):
    narrow, wide = write_quantized(checkpoint(family), tmp_path, "compressed fp8 weights")
    opened = Mock(wraps=safe_open)
    monkeypatch.setattr("aserve.layers.checkpoint.safe_open", opened)
    (prompt,) = random_prompts(20)
    got, path = scores(narrow, prompt)
    assert path["weights"] == "fp8" and opened.call_count == 2  # the other lists its tensors
    assert (got - Oracle(wide).scores(prompt)).abs().max() < 1e-3


@pytest.mark.parametrize(
    ("family", "options", "capability", "why"),
    [
        ("llama", dict(quantization="fp8"), (8, 0), "8.9, and this one has 8.0"),
        ("llama", dict(kv_cache_dtype="fp8"), (8, 6), "kv_cache_dtype=fp8 needs"),
        ("deepseek_v3", {}, (7, 5), "Latent attention"),
    ],
)
def test_a_gpu_that_is_too_old_is_named(checkpoint, family, options, capability, why):
    config = read_model_config(checkpoint(family))
    layout = ShardedModel(config, Options(), 0).cache_layout
    check_capability(Options(**options), config, layout, (8, 9))
    check_capability(Options(), config, layout, (8, 0))
    with pytest.raises(StartupError, match=why):
        check_capability(Options(**options), config, layout, capability)


def test_narrow_weights_that_the_config_does_not_declare_are_refused(checkpoint, tmp_path):
    narrow, wide = write_quantized(checkpoint("llama", **SIZES), tmp_path, "modelopt fp8")
    shutil.copy(wide / "config.json", narrow)
    with pytest.raises(StartupError, match="float8_e4m3fn"):
        Engine(narrow)
