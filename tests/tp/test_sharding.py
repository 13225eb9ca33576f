import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open

from aserve.comm.all_reduce import choose_routes
from aserve.core.sharding import split_aligned, split_heads
from tests.cli.processes import run

seeded = settings(derandomize=True, deadline=None)


@seeded
@given(st.integers(1, 200_000), st.integers(1, 16))
def test_parts_cover_a_size_once_and_about_evenly(size, parts):
    parts = min(parts, size)
    spans = split_aligned(size, parts)
    assert [0, *(span.stop for span in spans)] == [*(span.start for span in spans), size]
    assert min(map(len, spans)) > 0 and max(map(len, spans)) <= 1.3 * size / parts + 1


@seeded
@given(st.integers(1, 8), st.integers(1, 8), st.integers(1, 64))
def test_each_query_head_lies_with_its_kv_head_on_one_rank(kv_heads, group, parts):
    heads = kv_heads * group
    split = split_heads(heads, kv_heads, min(parts, heads))
    assert len(split) == min(parts, heads)
    assert [head for queries, _ in split for head in queries] == list(range(heads))
    for queries, kv in split:
        local_group = len(queries) // len(kv)
        assert [h // group for h in queries] == [kv[n // local_group] for n in range(len(queries))]


def test_auto_goes_by_size_and_rank_count():
    def way(ranks, tokens):
        return next(way for most, way in choose_routes("auto", ranks, 8192) if tokens <= most)

    assert [way(2, n) for n in (1, 512, 513)] == ["oneshot", "oneshot", "nccl"]
    assert [way(8, n) for n in (1, 100, 4096)] == ["oneshot", "twoshot", "nccl"]


def test_the_plan_command_needs_only_the_config(checkpoint, tmp_path):
    folder = checkpoint("qwen2")
    (tmp_path / "config.json").write_bytes((folder / "config.json").read_bytes())
    with safe_open(folder / "model.safetensors", "pt") as file:
        stored = sum(file.get_tensor(name).nbytes for name in file.keys())  # noqa: SIM118
    assert f"Weights: {stored:,} bytes" in run("plan", tmp_path, "--dtype", "float32").stdout
    printed = run("plan", tmp_path, "--tp", 4, "--pp", 2, "--memory", 1).stdout
    last = printed[printed.index("Rank 7: stage 1") :]
    assert "q_proj.weight [48:64, :] of [64, 64]" in last
    assert "k_proj.weight [16:32, :] of [32, 64]" in last
    assert last.index("all-reduce + norm of 64") < last.index("all-gather of 320 at lm_head")
    assert "devices of 1 GiB" in last


@pytest.mark.parametrize(("flag", "advice"), [("--tp", "up to 4 works"), ("--pp", "Lower pp")])
def test_a_layout_that_cannot_work_is_refused_with_those_that_can(checkpoint, flag, advice):
    refused = run("plan", checkpoint(), flag, 5)
    assert refused.returncode == 1 and advice in refused.stderr and not refused.stdout
