"""The later families in block FP8 and NVFP4, with their experts stored as each tool stores them."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from aserve import StartupError
from aserve.core.quantization import read_quantization
from tests.engine import Engine, Oracle
from tests.models import expert_layouts as layouts
from tests.models.expert_layouts import write_layout
from tests.models.quantized import SCHEMES
from tests.models.test_quantization import SMALL, scores
from tests.models.test_transformers import DEVICES, random_prompts
from tests.moe.test_expert_parallelism import EXACT, check

# Two ranks cut no block. As in published models, some widths end in half a block.
BLOCKS = dict(vocab_size=259, hidden_size=128, intermediate_size=192, head_dim=64)
BLOCKS |= dict(num_hidden_layers=2, initializer_range=0.08)
WINDOWS = dict(layer_types=["sliding_attention", "full_attention"])
DELTANET = dict(full_attention_interval=2, linear_value_head_dim=64)
DELTANET_MOE = DELTANET | dict(moe_intermediate_size=256, shared_expert_intermediate_size=256)
SIZES = {
    "nemotron_h": dict(num_hidden_layers=5, mamba_num_heads=8, mamba_head_dim=32, n_groups=2)
    | dict(moe_intermediate_size=192, moe_shared_expert_intermediate_size=256),
    "qwen3_5_text": DELTANET,
    "qwen3_5_moe_text": DELTANET_MOE,
    "qwen3_next": DELTANET_MOE,
    "glm4_moe": dict(moe_intermediate_size=256),
    "gpt_oss": {},
    "gemma3_text": {},
    "gemma4_text/experts": WINDOWS | dict(global_head_dim=64, moe_intermediate_size=256),
    "granitemoehybrid": dict(layer_types=["mamba", "attention"], shared_intermediate_size=256),
}
BLOCK_FP8, NVFP4 = "compressed block weights", "modelopt nvfp4"
CASES = [
    *((family, BLOCK_FP8, layouts.apart) for family in SIZES if family != "gpt_oss"),
    ("gemma4_text/experts", "modelopt block", layouts.by_transformers),
    ("gemma4_text/experts", "compressed nvfp4", layouts.apart),
    ("gemma4_text/experts", NVFP4, layouts.under_moe),
    ("gemma4_text/experts", NVFP4, layouts.stacked_by_halves),
    ("granitemoehybrid", BLOCK_FP8, layouts.stacked),
    ("granitemoehybrid", "compressed nvfp4", layouts.stacked),
    ("granitemoehybrid", "compressed nvfp4", layouts.apart),
    ("gpt_oss", NVFP4, layouts.transposed),
    ("gpt_oss", BLOCK_FP8, layouts.unzipped),
]


@pytest.fixture(scope="module")
def twins(checkpoint, tmp_path_factory):
    written = {}

    def write(*case):
        if case not in written:
            source = checkpoint(case[0], **BLOCKS | SIZES[case[0]])
            written[case] = write_layout(source, tmp_path_factory.mktemp("twins"), *case[1:])
        return written[case]

    return write


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("family", "scheme", "layout"), CASES)
def test_a_checkpoint_matches_its_dequantized_twin(twins, family, scheme, layout, device):
    (narrow, wide), (prompt,) = twins(family, scheme, layout), random_prompts(40)
    with Engine(narrow, device=device, **SMALL) as engine:
        # Only DeltaNet's gates stay unquantized.
        held = SCHEMES[scheme][2] + ", plain" * family.startswith("qwen")
        assert engine.runner.path["weights"] == held and not engine.runner.warnings
        Oracle(wide).check_greedy(prompt, *engine.generate([prompt], max_tokens=4))


@pytest.mark.parametrize(("family", "scheme", "layout"), CASES)
def test_scales_are_cut_with_their_weights(pool, twins, family, scheme, layout):
    narrow, wide = twins(family, scheme, layout)
    oracle = Oracle(wide)
    check(narrow, oracle, tp=2, workers=pool, **EXACT)
    if layout not in (layouts.apart, layouts.under_moe):
        check(narrow, oracle, ep=2, workers=pool, **EXACT)


@pytest.mark.parametrize(
    ("family", "scheme", "layout"),
    [
        ("qwen3_next", "deepseek", layouts.apart),
        ("nemotron_h", "deepseek", layouts.apart),
        ("granitemoehybrid", "modelopt fp8", layouts.stacked),
        ("gpt_oss", "modelopt fp8", layouts.transposed),
    ],
)
def test_fp8_activations(twins, family, scheme, layout):
    (narrow, wide), (prompt,) = twins(family, scheme, layout), random_prompts(60)
    got, path = scores(narrow, prompt)
    assert SCHEMES[scheme][2] in path["weights"]
    assert 1e-3 < (got - Oracle(wide).scores(prompt)).abs().median() < 0.1


def test_stacked_scales_of_another_shape_are_refused(checkpoint, tmp_path):
    source = checkpoint("granitemoehybrid")
    narrow, _ = write_layout(source, tmp_path, "modelopt fp8", layouts.stacked)
    tensors = load_file(narrow / "model.safetensors")
    tensors["model.layers.1.block_sparse_moe.input_linear.weight_scale"] = torch.ones(5, 3)
    save_file(tensors, narrow / "model.safetensors")
    with pytest.raises(StartupError, match=r"has the shape \[5, 3\], which does not scale"):
        Engine(narrow)


def test_the_formats_of_draft_layers_do_not_count():
    layers = {"model.layers.0.mlp": "NVFP4", "mtp.layers.0.mlp": "MXFP8"}
    layers["model.layers.0.self_attn"] = "FP8_BLOCK_SCALES"
    written = {name: dict(quant_algo=algorithm) for name, algorithm in layers.items()}
    declared = read_quantization(dict(quant_algo="MIXED_PRECISION", quantized_layers=written))
    assert declared.formats == ("block fp8", "nvfp4")


@pytest.mark.parametrize("prefix", ["language_model.backbone.", "language_model.model."])
def test_nemotron_omni_as_nvidia_and_as_transformers_name_it(checkpoint, tmp_path, prefix):
    source = checkpoint("nemotron_h")
    text = json.loads((source / "config.json").read_text())
    outer = dict(model_type="NemotronH_Nano_Omni_Reasoning_V3", llm_config=text)
    (tmp_path / "config.json").write_text(json.dumps(outer))
    tensors = {
        name.replace("backbone.", prefix).replace("lm_head", "language_model.lm_head"): tensor
        for name, tensor in load_file(source / "model.safetensors").items()
    }
    save_file(tensors | {"mlp1.0.weight": torch.ones(4)}, tmp_path / "model.safetensors")
    with Engine(tmp_path) as engine:
        assert not engine.runner.warnings
        Oracle(source).check_greedy([5, 6, 7], *engine.generate([[5, 6, 7]]))
