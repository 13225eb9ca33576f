import importlib
import importlib.util
import random
import sys

import pytest
import torch
from safetensors.torch import save_file

from aserve import StartupError
from aserve.bench.checkpoints import write_checkpoint
from aserve.bench.shapes import CONFIGS
from aserve.core.quantization import read_quantization
from aserve.core.sharding import Shard
from aserve.kernels.gemm.reference import dequantize
from aserve.layers.checkpoint import Checkpoint
from aserve.layers.formats import FORMATS
from aserve.layers.formats.base import take_shard
from aserve.layers.loader import join
from aserve.layers.module import Weight
from tests.engine import Engine, Oracle
from tests.models import int4_files as files
from tests.models.int4_files import AWQ, GPTQ, SCHEMES, compressed_config, rounded, write_int4
from tests.models.quantized import EXPERTS, SIZES
from tests.models.test_quantization import SMALL, scores
from tests.models.test_transformers import random_prompts

(PROMPT,) = random_prompts(40)


def assert_matches(narrow, wide, weights="int4", **options):
    with Engine(narrow, **SMALL | options) as engine:
        (reply,) = engine.generate([PROMPT], max_tokens=1, prompt_logprobs=0)
        assert engine.runner.path["weights"] == weights and not engine.runner.warnings
    assert (torch.tensor(reply.prompt_logprobs) - Oracle(wide).scores(PROMPT)).abs().max() < 1e-3


@pytest.mark.parametrize("scheme", ["awq", "gptq ordered", "w4a16"])
def test_linears_and_experts_match_their_dequantized_twin(checkpoint, tmp_path, scheme):
    assert_matches(*write_int4(checkpoint("deepseek_v3", **EXPERTS), tmp_path, scheme))


@pytest.mark.parametrize(
    ("family", "options"), [("qwen3_5_moe_text", {}), ("qwen2", dict(model_impl="transformers"))]
)
def test_other_kinds_of_model(checkpoint, tmp_path, family, options):
    assert_matches(*write_int4(checkpoint(family), tmp_path, "w4a16"), **options)


def test_fused_linears_with_different_orders_are_widened(checkpoint, tmp_path):
    folders = write_int4(checkpoint("qwen2", **SIZES), tmp_path, "gptq ordered", owner="$")
    assert_matches(*folders, weights="int4, plain")


@pytest.mark.gpu
@pytest.mark.parametrize(("scheme", "dtype"), [("awq", "float16"), ("gptq ordered", "bfloat16")])
def test_graphs_of_every_size_on_a_gpu(checkpoint, tmp_path, scheme, dtype):
    """A long prompt and a short one take different GEMMs, and a reply takes the GEMV."""
    source = checkpoint("qwen3_moe", **SIZES, moe_intermediate_size=128, mlp_only_layers=[0])
    narrow, wide = write_int4(source, tmp_path, scheme)
    oracle, options = Oracle(wide), dict(kv_cache_tokens=2048, max_num_batched_tokens=640)
    with Engine(narrow, device="cuda", dtype=dtype, max_num_seqs=2, **options) as engine:
        assert engine.runner.path["weights"] == "int4" and engine.runner.path["graphs"] != "0"
        for prompt in random_prompts(600, 40):
            (reply,) = engine.generate([prompt], max_tokens=24)
            exact = oracle.scores(prompt + reply.tokens)[len(prompt) - 1 :]
            assert (torch.tensor(reply.logprobs) - exact).abs().median() < 0.03


def read(folder, tensors, config, shard):
    stored = {f"x.{key}": tensor.contiguous() for key, tensor in tensors.items()}
    save_file(stored, folder / "model.safetensors")
    checkpoint = Checkpoint(folder, torch.device("cpu"), torch.float32)
    try:
        return FORMATS["int4"].read(
            checkpoint, Weight("x.weight", shard), read_quantization(config)
        )
    finally:
        checkpoint.close_files()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_any_shard_is_exact(tmp_path, scheme):
    config, store, size, symmetric, scattered = SCHEMES[scheme]
    rng = random.Random(0)
    for seed in range(12):
        shape, axis = (8 * rng.randint(1, 6), 8 * rng.randint(2, 50)), seed % 2
        weight = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
        result = rounded(weight, size, symmetric=symmetric, seed=seed if scattered else None)
        a, b, c, d = sorted(rng.sample(range(shape[axis] + 1), 4))
        shard = Shard(shape, axis, (range(a, b), range(c, d))[: seed % 3])
        matrix = read(tmp_path, store(result), config, shard)
        assert torch.equal(dequantize(matrix), take_shard(result.weight, shard))


def test_groups_of_two_sizes_fuse_and_whole_groups_need_no_order(tmp_path):
    results = [rounded(torch.randn(8, 512), size) for size in (32, 256)]
    shard, config = Shard((8, 512), 1, (range(128, 448),)), GPTQ | dict(dynamic={"-:head": {}})
    fused = join([read(tmp_path, files.gptq(r), config, shard) for r in results], torch.cat)
    assert (fused.format, fused.block, fused.order) == ("int4", 32, None)
    assert torch.equal(dequantize(fused), torch.cat([r.weight[:, 128:448] for r in results]))


def test_a_zero_point_of_zero_borrows_from_its_neighbour_in_gptq(tmp_path):
    result = rounded(torch.randn(16, 128), 128)._replace(zeros=torch.arange(16)[:, None] % 3)
    matrix = read(tmp_path, files.gptq(result), GPTQ, Shard((16, 128)))
    assert torch.equal(dequantize(matrix), result.weight)


def test_older_compressed_tensors_left_zero_points_unpacked(tmp_path):
    result = rounded(torch.randn(16, 128), 32)
    tensors = files.compressed(result) | dict(weight_zero_point=(result.zeros - 8).to(torch.int8))
    matrix = read(tmp_path, tensors, compressed_config(32, symmetric=False), Shard((16, 128)))
    assert torch.equal(dequantize(matrix), result.weight)


@pytest.mark.parametrize(
    ("scheme", "change", "named"),
    [
        ("gptq ordered", dict(g_idx=None), "x.g_idx is missing"),
        ("gptq", dict(g_idx=torch.arange(256).int()), "one of 2 groups"),
        ("awq", dict(qzeros=None), "lacks the tensor x.qzeros"),
        ("awq", dict(scales=torch.ones(8, 16)), "8 groups for 256 inputs"),
        ("awq", dict(scales=torch.ones(16, 4)), "does not scale"),
        ("w4a16 by channel", dict(weight_zero_point=None), "lacks the tensor x.weight_zero_point"),
    ],
)
def test_tensors_that_contradict_the_config_are_refused(tmp_path, scheme, change, named):
    config, store, size, *_ = SCHEMES[scheme]
    tensors = store(rounded(torch.randn(16, 256), size)) | change
    with pytest.raises(StartupError, match=named):
        read(
            tmp_path, {k: t for k, t in tensors.items() if t is not None}, config, Shard((16, 256))
        )


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (GPTQ | dict(bits=8), "GPTQ of 8 bits"),
        (GPTQ | dict(dynamic={".*down_proj": dict(bits=3)}), "GPTQ of 3 bits"),
        (GPTQ | dict(group_size=16), "groups of 16"),
        (GPTQ | dict(checkpoint_format="marlin"), "marlin layout"),
        (GPTQ | dict(is_marlin_format=True), "marlin layout"),
        (GPTQ | dict(pack_dtype="int16"), "int16"),
        (GPTQ | dict(rotation="hadamard"), "rotation"),
        (AWQ | dict(version="gemv"), "gemv layout"),
        (AWQ | dict(backend="llm-awq"), "llm-awq layout"),
        (compressed_config(128) | dict(format="marlin-24"), "marlin-24 layout"),
        (compressed_config(128, num_bits=8), "int8 by group of 128"),
    ],
)
def test_other_layouts_are_refused_by_name(config, named):
    with pytest.raises(StartupError, match=named):
        read_quantization(config)


def import_alone(monkeypatch, name):
    """Without its package's `__init__`, whose models no longer import with transformers."""
    package = name.partition(".")[0]
    if (spec := importlib.util.find_spec(package)) is None:
        pytest.skip(f"needs {package}")
    monkeypatch.setitem(sys.modules, package, importlib.util.module_from_spec(spec))
    return importlib.import_module(name)


def linear_of(result):
    linear = torch.nn.Linear(*result.codes.shape[::-1], bias=False)
    linear.weight.data = result.weight
    return linear


def test_files_that_autoawq_packs(checkpoint, tmp_path, monkeypatch):
    kind = import_alone(monkeypatch, "awq.modules.linear.gemm").WQLinear_GEMM

    def store(r):
        scales, zeros = r.steps.T.float(), r.zeros.T
        return kind.from_linear(linear_of(r), 4, 64, scales=scales, zeros=zeros).state_dict()

    assert_matches(*write_int4(checkpoint("qwen2", **SIZES), tmp_path, "awq", store))


def test_files_that_autogptq_packs_in_activation_order(checkpoint, tmp_path, monkeypatch):
    kind = import_alone(monkeypatch, "auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear

    def store(r):
        packed = kind(4, 64, *r.codes.shape[::-1], bias=False)
        packed.pack(linear_of(r), r.steps.float(), r.zeros.float(), r.groups.int())
        return packed.state_dict()

    assert_matches(*write_int4(checkpoint("qwen2", **SIZES), tmp_path, "gptq ordered", store))


@pytest.mark.parametrize("preset", ["W4A16", "W4A16_ASYM"])
def test_folders_that_compressed_tensors_writes(checkpoint, tmp_path, preset):
    """The package also makes the reference, by unpacking what it has saved."""
    package = pytest.importorskip("compressed_tensors")
    model = (oracle := Oracle(checkpoint("qwen2", head_dim=32, **SIZES))).model
    config = package.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    package.quantization.apply_quantization_config(model, config)
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            result = rounded(module.weight.data, 128, symmetric=preset == "W4A16")
            module.weight_scale.data.copy_(result.steps)
            module.weight_zero_point.data.copy_(result.zeros - 8)
    compressor = package.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    compressor.decompress_model(model)
    got, path = scores(tmp_path, PROMPT)
    assert path["weights"] == "int4" and (got - oracle.scores(PROMPT)).abs().max() < 1e-3


def test_the_benchmark_shape_is_what_compressed_tensors_reads(tmp_path):
    pytest.importorskip("compressed_tensors")
    sizes = dict(hidden_size=128, intermediate_size=256, num_attention_heads=8, head_dim=16)
    write_checkpoint(
        CONFIGS["int4-8b"] | sizes | dict(num_hidden_layers=1, vocab_size=320), tmp_path
    )
    got, path = scores(tmp_path, PROMPT)
    oracle = Oracle(tmp_path)
    assert path["weights"] == "int4" and (got - oracle.scores(PROMPT)).abs().max() < 1e-3
    assert oracle.model.model.layers[0].mlp.up_proj.weight.std() == pytest.approx(0.02, rel=0.03)


def test_weights_that_config_json_does_not_declare_are_named_as_such(checkpoint, tmp_path):
    source = checkpoint("qwen2", **SIZES)
    narrow, _ = write_int4(source, tmp_path, "gptq")
    (narrow / "config.json").write_text((source / "config.json").read_text())
    with pytest.raises(StartupError, match=r"give config\.json a quantization_config"):
        Engine(narrow, **SMALL).__enter__()


def test_weights_stay_packed(checkpoint, tmp_path):
    sizes = []
    for folder in write_int4(checkpoint("llama", head_dim=64, **SIZES), tmp_path, "gptq"):
        with Engine(folder, dtype="bfloat16", **SMALL) as engine:
            sizes.append(engine.runner._loader.bytes_by_format.total())
    assert sizes[0] <= 0.275 * sizes[1]
