"""DeepSeek V4's weight formats, on a small V3 that is stored in the same way."""

import json
import shutil

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from aserve import StartupError
from aserve.core.families import FAMILIES
from aserve.core.model_config import read_model_config
from aserve.core.options import Options
from aserve.core.plan_query import PlanQuery
from aserve.core.sharding import Shard
from aserve.layers.checkpoint import Checkpoint
from aserve.models.deepseek import DeepseekV3ForCausalLM
from aserve.runner.plan_report import describe
from tests.engine import Engine, Oracle
from tests.models.quantized import EXPERTS, write_deepseek_v4
from tests.models.test_quantization import scores
from tests.models.test_transformers import DEVICES, random_prompts
from tests.moe.test_expert_parallelism import EXACT, check


@pytest.fixture(scope="module")
def twins(checkpoint, tmp_path_factory):
    source = checkpoint("deepseek_v3", **EXPERTS)
    return {
        kind: write_deepseek_v4(source, tmp_path_factory.mktemp(kind), kind)
        for kind in ("fp4", "fp8")
    }


def reconfigured(source, folder, **changes):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    written = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps(written))
    return folder


def with_exact_activations(source, folder):
    """ModelOpt's block FP8 leaves activations alone, so the twin is an exact oracle for it."""
    weights_only = dict(quant_method="modelopt", quant_algo="FP8_PB_WO")
    return reconfigured(source, folder, quantization_config=weights_only)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("kind", "held"), [("fp4", "block fp8, mxfp4"), ("fp8", "block fp8")])
def test_a_checkpoint_matches_its_dequantized_twin(twins, tmp_path, kind, held, device):
    (narrow, wide), (prompt,) = twins[kind], random_prompts(140)
    exact = Oracle(wide).scores(prompt)
    got, path = scores(narrow, prompt, device=device)
    assert path["weights"] == held and 1e-3 < (got - exact).abs().median() < 0.08
    got, path = scores(with_exact_activations(narrow, tmp_path), prompt, device=device)
    assert path["weights"] == held and (got - exact).abs().max() < 1e-3


def test_packed_experts_are_sharded_both_ways(pool, twins, tmp_path):
    narrow, wide = twins["fp4"]
    folder, oracle = with_exact_activations(narrow, tmp_path), Oracle(wide)
    for layout in dict(tp=2), dict(ep=2):
        ranks = check(folder, oracle, workers=pool, **layout, **EXACT)
        assert {rank["path"]["weights"] for rank in ranks} == {"block fp8, mxfp4"}


def test_the_plan_counts_routed_experts_as_packed(twins):
    def planned(kind):
        lines = describe(PlanQuery(read_model_config(twins[kind][0]), Options()))
        return int(next(line for line in lines if "Weights" in line).split()[1].replace(",", ""))

    stored = load_file(twins["fp4"][0] / "model.safetensors")
    packed = sum(tensor.nbytes for name, tensor in stored.items() if ".experts." in name)
    weights = 9 * 3 * 256 * 256
    assert planned("fp8") - planned("fp4") == weights * (1 + 4 / 128) - packed


@pytest.mark.parametrize(
    ("kind", "files", "experts"),
    [("fp4", "one", "mxfp4"), ("fp8", "one", None), ("fp8", "index", None), ("fp8", "", "mxfp4")],
)
def test_the_weights_tell_where_the_config_does_not(
    twins, tmp_path, monkeypatch, kind, files, experts
):
    monkeypatch.setitem(FAMILIES, "deepseek_v4", FAMILIES["deepseek_v3"])
    reconfigured(twins[kind][0], tmp_path, model_type="deepseek_v4", expert_dtype=None)
    if files != "one":
        part = (tmp_path / "model.safetensors").rename(tmp_path / "part.safetensors")
    if files == "index":
        index = dict(weight_map=dict.fromkeys(load_file(part), part.name))
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert read_model_config(tmp_path).quantization.experts == experts


def test_an_unknown_expert_dtype_is_refused(twins, tmp_path):
    with pytest.raises(StartupError, match="experts in int3"):
        read_model_config(reconfigured(twins["fp4"][0], tmp_path, expert_dtype="int3"))


def test_experts_that_are_only_partly_packed_are_refused(twins, tmp_path):
    packed, fp8 = (load_file(twins[kind][0] / "model.safetensors") for kind in ("fp4", "fp8"))
    downs = {name: tensor for name, tensor in fp8.items() if "down_proj" in name}
    save_file(packed | downs, reconfigured(twins["fp4"][0], tmp_path) / "model.safetensors")
    with pytest.raises(StartupError, match="are in block fp8 and mxfp4"):
        Engine(tmp_path)


def test_a_family_may_rename_stored_tensors(twins, tmp_path, monkeypatch):
    narrow, (prompt,) = twins["fp4"][0], random_prompts(20)
    expected, _ = scores(narrow, prompt)
    stored = load_file(narrow / "model.safetensors")
    renamed = {name.replace("self_attn", "attn"): tensor for name, tensor in stored.items()}
    save_file(renamed, reconfigured(narrow, tmp_path) / "model.safetensors")
    monkeypatch.setattr(
        DeepseekV3ForCausalLM, "declared_name", lambda _, name: name.replace("attn", "self_attn")
    )
    with Engine(tmp_path) as engine:
        assert not engine.runner.warnings
    assert torch.equal(scores(tmp_path, prompt)[0], expected)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
def test_integer_tensors_are_read_as_integers_only(tmp_path, dtype):
    table = torch.arange(12, dtype=dtype).view(4, 3)
    save_file({"tid2eid": table, "floats": table.float()}, tmp_path / "model.safetensors")
    checkpoint, shard = Checkpoint(tmp_path, torch.device("cpu"), torch.float32), Shard((4, 3))
    part = checkpoint.read_as("tid2eid", replace(shard, spans=(range(1, 3),)), torch.int32)
    assert part.dtype == torch.int32 and torch.equal(part, table[1:3])
    with pytest.raises(StartupError, match="calls for integers"):
        checkpoint.read_as("floats", shard, torch.int32)
    with pytest.raises(StartupError, match="calls for floats"):
        checkpoint.read_as("tid2eid", shard, torch.float32)
