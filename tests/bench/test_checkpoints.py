import math

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from aserve.bench.checkpoints import write_checkpoint
from aserve.bench.shapes import CONFIGS, tensor_groups
from tests.bench.servers import command

SHRUNK = dict(num_hidden_layers=2, hidden_size=32, intermediate_size=48, vocab_size=301)
SIZES = {"dense-0.6b": 596_049_920, "dense-8b": 8_030_261_248, "moe-16b": 15_960_110_208}


def shrunk(name):
    experts = dict(n_routed_experts=7, moe_intermediate_size=24) if "moe" in name else {}
    return CONFIGS[name] | SHRUNK | experts


@pytest.mark.parametrize("name", CONFIGS)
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
