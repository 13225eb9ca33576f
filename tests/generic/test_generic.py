"""A slice of `sweep.py`, and what is particular to models that transformers defines."""

import os
import subprocess
import sys

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from aserve import LLM, StartupError
from aserve.core.model_config import read_model_config
from aserve.core.options import Options
from aserve.kernels.suite import triton_kernels
from aserve.layers.mlp import MLP
from aserve.models.generic import model as generic_model
from aserve.models.generic import recognition, self_check, survey
from aserve.models.generic.attention import PagedAttention
from aserve.models.generic.parts import NormPart
from aserve.models.sharded import ShardedModel
from aserve.runner import executor, forward, inputs, metadata, runner
from tests.engine import Engine
from tests.generic.small_models import (
    read_sizes_in_process,
    small_config,
    write_default_config,
    write_small_model,
)
from tests.generic.sweep import OPTIONS, PROMPTS, check_one_rank, check_ranks, oracle_of
from tests.models.test_transformers import DEVICES
from tests.runner.test_interpreted import padded_shapes

SLOW = pytest.mark.skipif(not os.environ.get("ASERVE_TEST_SLOW"), reason="set ASERVE_TEST_SLOW=1")


@pytest.fixture
def small(tmp_path, monkeypatch):
    read_sizes_in_process(monkeypatch.setattr)
    return lambda kind, **overrides: write_small_model(tmp_path / kind, kind, **overrides)


def shard(folder, rank=0, **options):
    return ShardedModel(read_model_config(folder, "transformers"), Options(**options), rank)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "kind",
    ["gpt2", "opt", "stablelm", "cohere2", "gemma", "olmoe", "glm4_moe_lite", "apertus", "dots1"],
)
def test_the_tokens_of_transformers(small, kind, device):
    check_one_rank(small(kind), device=device)


@pytest.mark.parametrize(
    ("kind", "why"),
    [
        ("lfm2", "keeps state outside attention"),
        ("roberta", "does not take its positions as given"),
        ("llama4_text", "count positions themselves"),
        ("doge", "an attention mask of its own"),
        ("bloom", "transformers' attention interface"),
        ("jetmoe", "on the host"),
        ("param2moe", "rearranges the tensor"),
    ],
)
def test_what_would_be_wrong_is_refused_by_name(small, kind, why):
    with pytest.raises(StartupError, match=f"type {kind} is not supported: .*{why}"):
        Engine(small(kind), **OPTIONS)


def test_the_check_notices_a_small_fault(small, monkeypatch):
    folder, attend = small("olmo"), PagedAttention.__call__

    def sharper(attention, batch, q, *rest):
        return attend(attention, batch, q * 1.01, *rest)

    monkeypatch.setattr(PagedAttention, "__call__", sharper)
    self_check.check_model.cache_clear()
    with pytest.raises(StartupError, match="not those of its own forward pass"):
        shard(folder)


def yarn(**more):
    return dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=128, **more)


@pytest.mark.parametrize(
    ("kind", "overrides", "layers", "mlps"),
    [
        ("qwen3", dict(rope_parameters=yarn()), 2, 2),
        ("phi3", dict(partial_rotary_factor=0.5), 2, 2),
        ("smollm3", dict(no_rope_layers=[1, 0], attention_bias=True, mlp_bias=True), 2, 2),
        ("llama", dict(hidden_act="gelu"), 2, 0),  # which is within 0.001 of GeGLU's tanh form
        ("ministral3", dict(rope_parameters=yarn(llama_4_scaling_beta=0.0)), 2, 2),
        ("ministral3", dict(rope_parameters=yarn(llama_4_scaling_beta=0.1)), 0, 0),  # from 128 on
        ("granite", dict(residual_multiplier=0.999), 0, 0),
        ("helium", {}, 0, 0),  # it rotates neighbours
    ],
)
def test_a_layer_is_fused_only_if_it_is_the_same(small, kind, overrides, layers, mlps):
    folder = small(kind, num_hidden_layers=2, **overrides)
    assert shard(folder).model.path == {"fused": f"{layers} of 2 layers and {mlps} MLPs"}
    check_one_rank(folder)


def test_a_clamp_that_usual_values_never_reach_is_kept(monkeypatch):
    def clamped(mlp, x):
        return mlp.down_proj(mlp.act_fn(mlp.gate_proj(x).clamp(max=500)) * mlp.up_proj(x))

    monkeypatch.setattr("transformers.models.llama.modeling_llama.LlamaMLP.forward", clamped)
    forms = survey.survey_model(small_config("llama", num_hidden_layers=1).to_json_string()).forms
    survey.survey_model.cache_clear()
    assert forms[0].mlp == "model.layers.0.mlp"


def test_the_check_guards_fused_layers(small, monkeypatch):
    folder = small("llama", num_hidden_layers=3)
    survey.survey_model(read_model_config(folder, "transformers").json)
    at = recognition.Angles.at
    monkeypatch.setattr(recognition.Angles, "at", lambda angles, x: at(angles, 1.1 * x))
    with pytest.raises(StartupError, match="not those of its own forward pass"):
        shard(folder)


class Operations(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += not function.is_view
        return function(*args, **kwargs or {})


def test_a_llama_layer_takes_the_operations_and_collectives_of_the_family(small):
    def operations(layers, model_impl):
        folder = small("llama", num_hidden_layers=layers)
        with Engine(folder, **OPTIONS | dict(model_impl=model_impl)) as engine, Operations() as ran:
            engine.generate(PROMPTS[1:], max_tokens=2)
        return ran.count

    generic, native = (operations(4, k) - operations(2, k) for k in ("transformers", "aserve"))
    assert generic == native > 0
    kinds = [each.operation for each in shard(small("llama"), tp=2).collectives]
    assert kinds == ["all-reduce", *["all-reduce + norm"] * 7, "all-reduce", "all-gather"]


def test_a_large_step_runs_the_last_mlp_for_sampled_tokens_only(small, monkeypatch):
    rows, call = [], MLP.__call__
    monkeypatch.setattr(MLP, "__call__", lambda mlp, x: rows.append(len(x.plain)) or call(mlp, x))
    monkeypatch.setattr(forward, "_TRIMMED_FROM", 1)
    folder = small("llama", num_hidden_layers=2)
    with Engine(folder, **OPTIONS) as engine:
        (reply,) = engine.generate(PROMPTS[:1], max_tokens=1)
    assert rows[-2:] == [13, OPTIONS["max_num_seqs"]]
    oracle_of(folder).check_greedy(PROMPTS[0], reply)


def test_a_tp_plan_decides_which_linears_are_row_parallel(small, monkeypatch):
    plan = transformers.OlmoConfig.base_model_tp_plan | {"layers.*.mlp.down_proj": "colwise"}
    monkeypatch.setattr(transformers.OlmoConfig, "base_model_tp_plan", plan)
    replicated = shard(small("olmo", num_hidden_layers=1), tp=2).replicated
    assert replicated == ["mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"]


@SLOW
def test_a_model_of_full_size_is_planned_with_no_weights(small, tmp_path):
    write_default_config(tmp_path, "cohere2")
    sharded = shard(tmp_path, 1, tp=2)
    assert set(sharded.cache_layout.windows) == {4096, None} and not sharded.replicated


def test_fused_weights_are_sharded_by_what_each_rank_reads(small):
    def spans(kind, ending, **options):
        weights = shard(small(kind), 1, tp=2, **options).model.weights()
        return next(each.shard.spans for each in weights if each.name.endswith(ending))

    assert spans("gpt2", "c_attn.weight") == (range(32, 64), range(96, 128), range(160, 192))
    assert spans("gpt_neox", "query_key_value.weight") == (range(96, 192),)
    assert spans("phi3", "gate_up_proj.weight") == (range(48, 96), range(144, 192))
    assert spans("falcon", "dense_h_to_4h.weight") == (range(48, 96),)  # a subclass of Linear
    olmo = shard(small("olmo2"), tp=2)  # it normalizes all heads together
    assert olmo.replicated == ["self_attn.q_proj", "self_attn.k_proj"]
    assert len([*olmo.model.find(NormPart)]) == 17


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gpt2", dict(tp=2, pp=2, speculative="ngram")),
        ("olmoe", dict(tp=3, shard_all_unprocessed=True)),
        ("dots1", dict(tp=2)),
        ("phi3", dict(tp=2, pp=2)),
    ],
)
def test_several_ranks(small, pool, kind, options):
    status = check_ranks(small(kind), pool, **options)
    assert status["model_impl"] == "transformers"
    path = status["ranks"][1]["path"]
    assert path["replicated"] == "none"
    assert path["fused"].startswith("0 of") == (kind in ("gpt2", "olmoe"))


def test_a_family_runs_either_way(checkpoint, small):
    assert read_model_config(checkpoint()).model_impl == "aserve"
    check_one_rank(checkpoint("gemma2"))
    with pytest.raises(StartupError, match="GPT2LMHeadModel is not one of aserve's own"):
        read_model_config(small("gpt2"), "aserve")


def test_options_that_need_a_family(small, checkpoint):
    for options, why in (
        (dict(ep=2), "takes no ep"),
        (dict(draft_model=str(checkpoint())), "only speculative=ngram"),
    ):
        with pytest.raises(StartupError, match=why):
            Engine(small("olmoe"), **options)


@pytest.mark.parametrize(
    ("options", "weights"), [(dict(dtype="bfloat16"), "plain"), (dict(quantization="fp8"), "fp8")]
)
@pytest.mark.parametrize("kind", ["gpt2", "phi3"])
def test_fewer_bits(small, kind, options, weights):
    folder = small(kind)
    with Engine(folder, **OPTIONS | options) as engine:
        (reply,) = engine.generate(PROMPTS[:1], max_tokens=8)
        assert engine.runner.path["weights"] == weights
    wanted = oracle_of(folder).scores(PROMPTS[0] + reply.tokens)[-8:]
    assert 0 < (wanted - torch.tensor(reply.logprobs)).abs().mean() < 0.2


def test_longrope_ends_where_its_angles_would_change(small):
    rope = dict(rope_type="longrope", short_factor=[1.5] * 8, long_factor=[4.0] * 8)
    folder = small("phi3", rope_parameters=rope, original_max_position_embeddings=64)
    assert read_model_config(folder).context_length == 64
    check_one_rank(folder)


def test_no_code_of_a_checkpoint_is_run_and_a_family_needs_no_transformers(checkpoint, tmp_path):
    written = small_config("gpt2", auto_map={"AutoConfig": "own.Config"})
    written.to_json_file(tmp_path / "config.json")
    (tmp_path / "own.py").write_text("raise SystemExit('it ran')")
    assert read_model_config(tmp_path).num_hidden_layers == 4
    script = (
        "import sys, pathlib; from tests.engine import Engine;"
        "Engine(pathlib.Path(sys.argv[1])); assert 'transformers' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, checkpoint()], check=True, timeout=200)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU tests run all this for real")
@pytest.mark.parametrize("kind", ["olmoe", "phi3"])
@pytest.mark.lengthy
def test_padded_steps_through_the_triton_kernels(small, monkeypatch, kind):
    def gpu_builder(spec, capacity, device, dtype):
        return metadata.GroupedQueryBuilder(spec, capacity, device)

    monkeypatch.setattr(runner, "choose_kernels", lambda *_, **__: triton_kernels())
    monkeypatch.setattr(inputs, "metadata_builder", gpu_builder)
    monkeypatch.setattr(executor, "Shapes", padded_shapes)
    folder = small(kind, num_hidden_layers=1)
    with Engine(folder, **OPTIONS) as engine:
        oracle_of(folder).check_greedy(PROMPTS[1], *engine.generate(PROMPTS[1:], max_tokens=2))


@SLOW
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["olmoe", "dots1"])
def test_compiled(small, device, kind):
    check_one_rank(small(kind), compile=True, device=device)


@SLOW
@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize("name", ["openai-community/gpt2", "EleutherAI/pythia-70m"])
def test_trained_models(name, tp):
    with LLM(name, device="cpu", dtype="float32", tp=tp, kv_cache_tokens=2048) as llm:
        reply = llm.generate(PROMPTS[0], temperature=0, max_tokens=16, logprobs=0).result()
    best = oracle_of(name).logprobs(PROMPTS[0] + reply.token_ids)[-len(reply.token_ids) :].max(-1)
    assert reply.token_ids == best.indices.tolist()
    # On Pythia, transformers' own eager attention and SDPA differ by 0.002.
    assert reply.logprobs == pytest.approx(best.values.tolist(), abs=0.005)


def test_a_model_is_examined_on_one_thread_and_served_on_all(small, monkeypatch):
    seen, before = [], torch.get_num_threads()
    for name in "survey_model", "check_model":
        real = getattr(generic_model, name)
        spy = lambda *a, real=real: seen.append(torch.get_num_threads()) or real(*a)  # noqa: E731
        monkeypatch.setattr(generic_model, name, spy)
    torch.set_num_threads(2)
    try:
        shard(small("helium", num_hidden_layers=2))
        assert (seen, torch.get_num_threads()) == ([1, 1], 2)
    finally:
        torch.set_num_threads(before)
