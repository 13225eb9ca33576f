"""Checkpoints as they are really found, and limits that do not fit."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from aserve.core.errors import StartupError
from aserve.core.sharding import Shard
from aserve.kernels.hardware import runs_gluon
from aserve.layers import checkpoint as weights
from aserve.runner import runner
from tests.engine import Engine, Oracle
from tests.workers.harness import real_load, serving

PROMPT = list(range(10, 90))
TOKEN_BYTES = 4 * 2 * 2 * 16 * 4  # layers, keys and values, KV heads, head size, float32


def logprobs(folder, **options):
    with Engine(folder, **options) as engine:
        return engine.generate([PROMPT], max_tokens=3)[0].logprobs


@pytest.fixture
def folder(checkpoint, tmp_path):
    return shutil.copytree(checkpoint(), tmp_path / "a model")


def rewrite_config(folder, *dropped, **changed):
    config = json.loads((folder / "config.json").read_text())
    kept = {key: value for key, value in config.items() if key not in dropped}
    (folder / "config.json").write_text(json.dumps(kept | changed))


def split_in_three(folder):
    tensors = load_file(folder / "model.safetensors")
    files = {name: f"part-{index % 3}.safetensors" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "model.safetensors").unlink()
    return tensors


def test_shards_load_and_a_stray_file_is_ignored(checkpoint, folder):
    tensors = split_in_three(folder)
    save_file({name: torch.zeros_like(t) for name, t in tensors.items()}, folder / "z.safetensors")
    assert logprobs(folder) == logprobs(checkpoint())


def test_a_whole_model_saved_over_a_sharded_one_loads(checkpoint, folder):
    tensors = split_in_three(folder)
    for shard in folder.glob("part-*"):
        shard.unlink()
    save_file(tensors, folder / "model.safetensors")
    assert logprobs(folder) == logprobs(checkpoint())


@pytest.mark.parametrize("dropped", [None, "lm_head.weight", "model.embed_tokens.weight"])
def test_a_tied_config_is_read_as_transformers_reads_it(folder, dropped):
    """A merged fine-tune keeps the flag beside a head of its own. Tools save either of a pair."""
    rewrite_config(folder, tie_word_embeddings=True)
    tensors = load_file(folder / "model.safetensors")
    tensors.pop(dropped, None)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    with Engine(folder) as engine:
        Oracle(folder).check_greedy(PROMPT, *engine.generate([PROMPT]))
        assert not engine.runner.warnings


def test_a_makers_own_type_for_a_known_architecture_loads(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("deepseek_v3"), tmp_path / "kimi")
    rewrite_config(folder, model_type="kimi_k2")
    assert logprobs(folder) == logprobs(checkpoint("deepseek_v3"))


async def test_weights_that_the_config_leaves_out_are_named(folder, caplog):
    rewrite_config(folder, num_hidden_layers=2)
    async with serving(real_load(folder), None):
        (record,) = caplog.records
    assert "18 of the checkpoint's tensors are not used, such as model.layers.2." in record.message


def test_a_missing_shard_is_named(folder):
    split_in_three(folder)
    (folder / "part-1.safetensors").unlink()
    with pytest.raises(StartupError, match=r"lacks part-1\.safetensors"):
        Engine(folder)


def test_a_missing_tensor_is_named(folder):
    tensors = load_file(folder / "model.safetensors")
    del tensors["model.layers.2.mlp.up_proj.weight"]
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(StartupError, match=r"lacks the tensor model\.layers\.2\.mlp\.up_proj"):
        Engine(folder)


@pytest.mark.parametrize("kept", [0, 100, -100])
def test_a_download_that_broke_off_is_named(folder, kept):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(StartupError, match=r"model\.safetensors cannot be read"):
        Engine(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(intermediate_size=96), "config.json calls for"),
        (dict(model_type="own", architectures=["OwnForCausalLM"]), "OwnForCausalLM is not"),
        (dict(rope_scaling={"type": "longrope"}), "longrope is not supported"),
        (dict(num_hidden_layers=0), "num_hidden_layers"),
    ],
)
def test_a_config_that_cannot_be_served_says_why(folder, change, message):
    rewrite_config(folder, **change)
    with pytest.raises(StartupError, match=message):
        Engine(folder)


def test_sizes_may_be_written_as_floats_or_text(checkpoint, folder):
    rewrite_config(folder, num_hidden_layers=4.0, num_attention_heads="4")
    assert logprobs(folder) == logprobs(checkpoint())


def test_old_and_new_ways_to_write_rope_agree(folder):
    plain = logprobs(folder)
    rewrite_config(folder, rope_parameters=dict(rope_type="linear", factor=2, rope_theta=300))
    new = logprobs(folder)
    scaling = dict(type="linear", factor=2)
    rewrite_config(folder, "rope_parameters", rope_theta=300, rope_scaling=scaling)
    assert logprobs(folder) == new != plain


def test_ids_beyond_the_tokenizer_are_never_sampled(checkpoint):
    with Engine(checkpoint(), tokenizer_size=40) as engine:
        (reply,) = engine.generate([[5]], max_tokens=100, temperature=5.0, top_logprobs=5)
    assert max(reply.tokens + [id for line in reply.alternatives for id, _ in line]) < 40


def test_the_context_is_cut_to_what_memory_holds(checkpoint, monkeypatch):
    monkeypatch.setattr(runner, "free_host_memory", lambda: 2 * 336 * TOKEN_BYTES)
    with Engine(checkpoint()) as engine:
        assert engine.capacity.max_model_len == 320
    with pytest.raises(StartupError, match="max_model_len=512 does not fit: the cache holds 320"):
        Engine(checkpoint(), max_model_len=512)
    with pytest.raises(StartupError, match="room to cache 320 tokens, not kv_cache_tokens=999"):
        Engine(checkpoint(), kv_cache_tokens=999)


@pytest.mark.parametrize("module", [weights, runner])
def test_too_little_memory_is_one_clear_error(checkpoint, monkeypatch, module):
    monkeypatch.setattr(module, "free_host_memory", lambda: 1000)
    with pytest.raises(StartupError, match="Too little memory on cpu"):
        Engine(checkpoint())


def test_small_tensors_that_add_up_to_too_much_are_refused(checkpoint, monkeypatch):
    reader, asked = weights.Checkpoint(checkpoint(), torch.device("cpu"), torch.float32), []
    taken, name, shard = [], "model.norm.weight", Shard((64,))

    def free():
        asked.append(len(taken))
        return 1000 * 256 - sum(each.nbytes for each in taken)

    monkeypatch.setattr(weights, "free_host_memory", free)
    monkeypatch.setattr(weights, "_UNCHECKED_BYTES", 400 * 256)
    with pytest.raises(MemoryError):
        for _ in range(1001):
            taken.append(reader.read_as(name, shard, torch.float32))
    assert asked == [0, 400, 800, 1000] and len(taken) == 1000


@pytest.mark.gpu
def test_too_small_a_share_of_the_gpu_is_one_clear_error(checkpoint):
    with pytest.raises(StartupError, match="Raise gpu_memory_utilization"):
        Engine(checkpoint(), device="cuda", gpu_memory_utilization=0.001)


@pytest.mark.gpu
@pytest.mark.parametrize("eager", [False, True])
def test_no_request_waits_for_the_compiler(checkpoint, monkeypatch, eager):
    import triton

    compiled = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_post_compile_hook", lambda *, fn, **_: compiled.append(fn.name)
    )
    folder = checkpoint(intermediate_size=256 + 128 * eager + 8)  # which no other test compiles for
    options = dict(device="cuda", dtype="bfloat16", kv_cache_tokens=8192, enforce_eager=eager)
    with Engine(folder, **options) as engine:
        # Hopper's GEMM for few tokens serves every shape, so another test may have compiled it.
        hopper = runs_gluon(torch.device("cuda"))
        per_shape = {"_gemv", "_fused"} | (set() if hopper else {"_multiply"})
        assert per_shape <= {name.split(".")[-1] for name in compiled}
        compiled.clear()
        for streams, length in (1, 5), (2, 9), (3, 7), (13, 30), (30, 50):
            engine.generate([[3 + n] * length for n in range(streams)], max_tokens=3)
    assert compiled == []
