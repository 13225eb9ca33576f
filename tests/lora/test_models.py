"""Adapters on one rank in this process, against peft."""

import json
import os
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from aserve.core.errors import StartupError
from aserve.kernels.suite import triton_kernels
from aserve.runner import executor, inputs, runner
from tests.checkpoints import FAMILIES, HYBRIDS, MORE_FAMILIES
from tests.engine import Engine, Oracle
from tests.lora.adapters import PROMPTS, PeftOracle, load_adapters, write_adapter
from tests.models.int4_files import write_int4
from tests.models.quantized import SIZES
from tests.runner.test_interpreted import gpu_builder, padded_shapes

SLOW = os.environ.get("ASERVE_TEST_SLOW")
slow = pytest.mark.skipif(not SLOW, reason="it takes seconds to start")
QUICK = "qwen3_5_text", "deepseek_v3", "gemma4_text/shared"


def check_mixed_batch(engine, oracles, prompts=PROMPTS, **sampling):
    """`oracles` are by id, from the base model's."""
    asked = [(prompt, id) for prompt in prompts for id in range(len(oracles))]
    replies = engine.run([(prompt, {"adapter": id} | sampling) for prompt, id in asked])
    for (prompt, id), reply in zip(asked, replies, strict=True):
        oracles[id].check_greedy(prompt, reply)
    assert len({tuple(reply.logprobs) for reply in replies}) == len(replies)


@pytest.mark.parametrize(
    ("options", "prompts", "counted"),
    [
        (dict(max_loras=1, max_num_batched_tokens=32), PROMPTS, "steps"),
        (dict(max_loras=2, kv_cache_tokens=128), [[7], [8]], "preemptions"),
        (dict(speculative="ngram"), [[*range(3, 259)] * 2], "drafted_tokens"),
        pytest.param(dict(model_impl="transformers"), PROMPTS[:1], "steps", marks=slow),
    ],
)
def test_three_adapters_and_the_base_model(base, folders, oracles, options, prompts, counted):
    with Engine(base, **options) as engine:
        assert not load_adapters(engine, *folders.values())
        check_mixed_batch(
            engine, [*oracles.values()], prompts, max_tokens=36 if counted != "steps" else 6
        )
        assert getattr(engine.scheduler.counters(), counted)


@pytest.mark.parametrize("family", FAMILIES | MORE_FAMILIES | HYBRIDS if SLOW else QUICK)
def test_every_linear_of_a_family_but_the_experts(checkpoint, tmp_path, family):
    base = checkpoint(family)
    modules = dict(Oracle(base).model.named_modules())
    left_out = "lm_head|kv_b_proj|o_a_proj|(mixer|mamba).out_proj"  # peft refuses the last
    if any("experts" in name for name in modules):  # peft takes these names to mean the experts too
        left_out += "|(gate|up|down)_proj"
    linears = (name for name, module in modules.items() if type(module) is torch.nn.Linear)
    targets = "|".join(name for name in linears if not re.search(left_out, name))
    folder = write_adapter(base, tmp_path, target_modules=targets)
    with Engine(base) as engine:
        assert not load_adapters(engine, folder)
        check_mixed_batch(engine, [Oracle(base), PeftOracle(base, folder)], PROMPTS[:2])


@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU tests run all this for real")
@pytest.mark.lengthy
def test_padded_steps_with_the_triton_kernels(checkpoint, tmp_path, monkeypatch):
    base = checkpoint("llama", num_hidden_layers=1)
    folder = write_adapter(base, tmp_path)
    monkeypatch.setattr(runner, "choose_kernels", lambda *_, **__: triton_kernels())
    monkeypatch.setattr(inputs, "metadata_builder", gpu_builder)
    monkeypatch.setattr(executor, "Shapes", padded_shapes)
    with Engine(base, kv_cache_tokens=128, max_num_seqs=4, max_loras=2) as engine:
        assert not load_adapters(engine, folder) and engine.runner.path["kernels"] == "triton"
        oracles = [Oracle(base), PeftOracle(base, folder)]
        check_mixed_batch(engine, oracles, PROMPTS[3:], max_tokens=2)


def test_on_int4_weights_with_an_activation_order(checkpoint, tmp_path):
    narrow, wide = write_int4(checkpoint("llama", **SIZES), tmp_path, "gptq ordered")
    folder = write_adapter(wide, tmp_path / "adapter")
    with Engine(narrow) as engine:
        assert not load_adapters(engine, folder) and engine.runner.path["weights"] == "int4"
        check_mixed_batch(engine, [Oracle(wide), PeftOracle(wide, folder)], PROMPTS[:1])


@slow
def test_compiled_layers_serve_the_base_model_beside_adapters(base, folders, oracles):
    with Engine(base, compile=True) as engine:
        assert not load_adapters(engine, *folders.values())
        check_mixed_batch(engine, [*oracles.values()])
        check_mixed_batch(engine, [oracles[None]])


def test_on_fp8_weights_an_adapter_adds_no_error_of_its_own(base, folders, oracles):
    prompt = [*range(3, 250)]
    with Engine(base, quantization="fp8") as engine:
        assert not load_adapters(engine, folders["all"])
        scored = engine.run([(prompt, dict(adapter=id, prompt_logprobs=0)) for id in (0, 1)])
    plain, adapted = (torch.tensor(reply.prompt_logprobs) for reply in scored)
    rounding = (plain - oracles[None].scores(prompt)).abs().mean()
    assert (adapted - oracles["all"].scores(prompt)).abs().mean() < 1.5 * rounding
    assert (adapted - plain).abs().mean() > 3 * rounding


@pytest.fixture(scope="module")
def engine(base):
    with Engine(base) as engine:
        yield engine


def refusal_of(engine, folder):
    try:
        return load_adapters(engine, folder)
    except StartupError as error:
        return str(error)


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize(
    ("config", "settings", "named"),
    [
        ({}, dict(use_dora=True), "use_dora"),
        ({}, dict(modules_to_save=["lm_head"]), "modules_to_save.*lm_head"),
        ({}, dict(target_modules=["q_proj", "lm_head"]), "lm_head"),
        ({}, dict(target_modules=["embed_tokens"]), "embed_tokens"),
        ({}, dict(init_lora_weights="pissa"), "pissa"),
        ({}, dict(trainable_token_indices=[3]), "trainable_token_indices"),
        (dict(mlp_bias=True), dict(bias="all"), "bias to all"),
        (dict(hidden_size=32), {}, r"down_proj has an A of .* a B of \[32, 8\].*base model"),
        (dict(num_hidden_layers=5), {}, r"no linear model\.layers\.4\..*base model"),
        (dict(num_hidden_layers=1), {}, r"no weights for model\.layers\.1\..*base model"),
        (dict(num_hidden_layers=1), dict(target_modules=r".*\.q_proj"), r"no weights for .*\.1\."),
        (dict(num_hidden_layers=1), dict(exclude_modules=["v_proj"]), r"no weights for .*\.1\."),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(
    engine, checkpoint, tmp_path, config, settings, named
):
    folder = write_adapter(checkpoint("llama", vocab_size=259, **config), tmp_path, **settings)
    assert re.search(named, refusal_of(engine, folder))


@pytest.mark.parametrize(
    "settings",
    [
        dict(target_modules=r"model\.layers\.[02]\..*_proj"),
        dict(exclude_modules=r".*\.[13]\..*"),
        dict(exclude_modules=["model.layers.1.mlp.up_proj", "2.self_attn.q_proj"]),
    ],
)
def test_layers_that_were_left_out_on_purpose_are_no_wrong_base(engine, base, tmp_path, settings):
    assert not refusal_of(engine, write_adapter(base, tmp_path, **settings))


FIRST = "base_model.model.model.layers.0.mlp.up_proj.lora_B.weight"


@pytest.mark.parametrize(
    ("config", "tensors", "named"),
    [
        (dict(peft_type="IA3"), {}, "IA3"),
        (dict(use_the_next_variant=True), {}, "use_the_next_variant"),
        (dict(r=0), {}, r"\$\.r"),
        (dict(r=4), {}, "the rank 4"),
        (dict(rank_pattern={"(": 2}), {}, "no regular expression"),
        (dict(target_modules="*_proj"), {}, "no regular expression"),
        ({}, {FIRST: None}, "up_proj has only one"),
        ({}, {FIRST: torch.full((160, 8), torch.nan)}, "up_proj has values that are not finite"),
        ({}, {"base_model.model.score.weight": torch.ones(2)}, "score.weight"),
    ],
)
def test_a_faulty_folder_is_refused_by_name(engine, folders, tmp_path, config, tensors, named):
    shutil.copytree(folders["all"], tmp_path, dirs_exist_ok=True)
    path, file = tmp_path / "adapter_config.json", tmp_path / "adapter_model.safetensors"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    save_file({n: t for n, t in (load_file(file) | tensors).items() if t is not None}, file)
    assert re.search(named, refusal_of(engine, tmp_path))


def test_an_adapter_of_a_multimodal_model_applies_unless_it_trained_the_tower(
    engine, folders, oracles, tmp_path
):
    shutil.copytree(folders["all"], tmp_path, dirs_exist_ok=True)
    file = tmp_path / "adapter_model.safetensors"
    tensors = {
        n.replace(".layers.", ".language_model.layers."): t for n, t in load_file(file).items()
    }
    tower = "base_model.model.model.vision_tower.layers.0.q_proj.lora_{}.weight".format
    tensors[tower("A")] = torch.ones(8, 4)
    save_file(tensors | {tower("B"): torch.ones(4, 8)}, file)
    assert "vision_tower" in load_adapters(engine, tmp_path)
    save_file(tensors | {tower("B"): torch.zeros(4, 8)}, file)
    assert not load_adapters(engine, tmp_path)
    check_mixed_batch(engine, [oracles[None], oracles["all"]], PROMPTS[:1])
