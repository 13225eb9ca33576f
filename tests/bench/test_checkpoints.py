import math

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from aserve.bench.checkpoints import _bytes, write_checkpoint
from aserve.bench.shapes import CONFIGS
from aserve.bench.tensors import tensor_groups
from tests.bench.servers import command
from tests.engine import Engine

SHRUNK = dict(num_hidden_layers=2, hidden_size=32, intermediate_size=48, vocab_size=301)
SIZES = {"dense-0.6b": 596_049_920, "dense-8b": 8_030_261_248, "moe-16b": 15_960_110_208}


def shrunk(name):
    experts = dict(n_routed_experts=7, moe_intermediate_size=24) if "moe" in name else {}
    return CONFIGS[name] | SHRUNK | experts


@pytest.mark.parametrize("name", SIZES)
def test_transformers_loads_every_tensor(name, tmp_path):
    groups = tensor_groups(CONFIGS[name])
    assert sum(math.prod(shape) for group in groups for shape in group.values()) == SIZES[name]
    write_checkpoint(shrunk(name), tmp_path)
    model, faults = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(faults.values())
    weights = model.model.layers[1].self_attn.o_proj.weight
    assert weights.dtype == torch.bfloat16 and abs(weights.float().mean().item()) < 1e-3
    assert weights.float().std().item() == pytest.approx(0.02, rel=0.02)
    assert not weights.equal(model.model.layers[0].self_attn.o_proj.weight)
    assert model.model.norm.weight.eq(1).all()
    deviation = model.model.embed_tokens.weight.float().std().item()
    assert deviation == pytest.approx(0.02 if name == "dense-0.6b" else 1, rel=0.05)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    ids = tokenizer.apply_chat_template([{"role": "user", "content": "w7 w300"}])["input_ids"]
    assert ids == [7, 300] and model(torch.tensor([ids])).logits.isfinite().all()


@pytest.mark.parametrize("name", ["delta-9b", "mamba-9b"])
def test_transformers_loads_every_tensor_of_a_hybrid(name, tmp_path):
    pattern = dict(hybrid_override_pattern="M*-") if name == "mamba-9b" else {}
    write_checkpoint(shrunk(name) | pattern | dict(num_hidden_layers=4, chunk_size=4), tmp_path)
    model, faults = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(faults.values())
    assert (
        model(torch.tensor([[7, 300]])).logits.std() > 0.05
    )  # which a norm of zeros would not give


def test_the_mxfp4_shape_has_the_size_of_the_published_model_and_runs(tmp_path):
    groups = tensor_groups(CONFIGS["oss-20b"])
    assert sum(_bytes(*each) for group in groups for each in group.items()) == 13_761_264_768
    write_checkpoint(shrunk("oss-20b") | dict(intermediate_size=64), tmp_path)
    with Engine(tmp_path, kv_cache_tokens=512) as engine:
        assert engine.runner.path["weights"] == "mxfp4, plain" and not engine.runner.warnings
        assert all(map(math.isfinite, engine.generate([[7, 300]])[0].logprobs))


def test_the_bytes_are_the_same_each_time(tmp_path):
    for folder in "ab":
        write_checkpoint(shrunk("moe-16b"), tmp_path / folder)
    for file in (tmp_path / "a").iterdir():
        assert file.read_bytes() == (tmp_path / "b" / file.name).read_bytes()


async def test_the_command_never_writes_over_a_model(tmp_path, monkeypatch):
    monkeypatch.setitem(CONFIGS, "dense-8b", shrunk("dense-8b"))
    words = ["bench", tmp_path / "model", "--write-checkpoint", "dense-8b"]
    assert await command(*words, "--layers", 1) == 0
    assert "is not empty" in await command(*words)
    assert len([*(tmp_path / "model").glob("*.safetensors")]) == 3
