"""The CPU's BF16 kernels against the references, at seeded random sizes."""

import random
from dataclasses import replace

import numba
import numpy as np
import pytest
import torch

from aserve.kernels.activation.reference import SWIGLU
from aserve.kernels.attention.reference import Softmax
from aserve.kernels.cpu.exponential import exp
from aserve.kernels.gemm import numba as gemm
from aserve.kernels.gemm.numba_tiles import tiled_linear
from aserve.kernels.norm.reference import Norm
from aserve.kernels.rope.reference import HeadNorms
from aserve.kernels.suite import choose_kernels, torch_kernels
from tests.kernels.cases import DEVICE, assert_near, ints, normal, scattered_batch
from tests.kernels.test_sampling import check_drafts_change_no_sample, random_settings, sample

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="the cases are made on the GPU here")
BF16, REFERENCE = torch.bfloat16, torch_kernels()
seeded = pytest.mark.parametrize("seed", range(12))


@pytest.fixture
def kernels(monkeypatch):
    """Three threads divide nothing evenly, and no kernel may hand its work to the reference."""
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    for name in (
        "norm.reference.add_norm",
        "rope.reference.rope_write",
        "attention.reference.attend",
    ):
        monkeypatch.setattr(f"aserve.kernels.{name}", None)
    yield choose_kernels(torch.device("cpu"), BF16, compiled=False)
    torch.set_num_threads(threads)


def gemm_case(rng, outputs, inputs, tokens=None):
    x = normal(tokens or rng.randint(1, 3), inputs + 5, dtype=BF16)[:, :inputs]
    weight, bias = normal(outputs, inputs, dtype=BF16), normal(outputs, dtype=BF16)
    bias = rng.choice([None, bias])
    return x, weight, bias, x.double() @ weight.double().T + (0 if bias is None else bias)


@seeded
def test_linear(kernels, seed):
    rng = random.Random(seed)
    x, weight, bias, wanted = gemm_case(rng, rng.randint(1, 360), 16 * rng.randint(1, 40))
    assert_near(gemm.few_tokens_or(None, 3)(x, weight, bias), wanted)


@pytest.mark.parametrize("most_inputs", [20, 700, 6000], ids=["tiny", "one pass", "several"])
@seeded
def test_tiled_linear(kernels, seed, most_inputs):
    rng = random.Random(seed)
    sizes = rng.randint(1, 50), rng.randint(1, most_inputs), rng.randint(4, 70)
    x, weight, bias, wanted = gemm_case(rng, *sizes)
    assert_near(tiled_linear(x, weight, bias), wanted)


def test_a_token_that_is_not_finite_spoils_no_other_in_its_tile(kernels):
    x, weight, bias, wanted = gemm_case(random.Random(0), 20, 48, tokens=19)
    x[18], x[3] = torch.nan, torch.inf
    out, sound = tiled_linear(x, weight, bias), x.isfinite().all(1)
    assert_near(out[sound], wanted[sound])
    assert not out[~sound].isfinite().any()


def test_the_exponential():
    of_each = numba.njit(lambda values: np.array([exp(each) for each in values]))
    x = np.linspace(-87, 88, 100_001, dtype=np.float32)
    np.testing.assert_allclose(of_each(x), np.exp(x.astype(np.float64)), rtol=1e-5)
    ends = of_each(np.float32([-np.inf, -100, 0, np.nan, 88, 1e30]))
    np.testing.assert_array_equal(ends, [0, 0, 1, np.nan, ends[4], ends[4]])


@pytest.mark.skipif(not torch.cpu._is_avx512_bf16_supported(), reason="needs BF16 instructions")
@seeded
def test_packed_linear(kernels, seed, monkeypatch):
    rng, linear = random.Random(seed), gemm.PackedLinear()
    x, weight, bias, wanted = gemm_case(rng, rng.randint(64, 700), 8 * rng.randint(8, 75))
    packed = linear.pack(weight)
    assert_near(linear(x, packed, bias), wanted)
    if weight.shape not in linear.strips:
        pytest.skip("oneDNN packs this shape in a layout that no kernel reads")
    monkeypatch.setattr(gemm, "packed_linear", None)
    assert_near(linear(x, packed, bias), wanted)


@pytest.mark.parametrize("width", [32, 64])
@seeded
def test_each_layout_of_packed_weights_on_any_cpu(kernels, seed, width, monkeypatch):
    rng = random.Random(seed)
    x, weight, bias, wanted = gemm_case(rng, rng.randint(1, 300), 8 * rng.randint(1, 40))
    padded = torch.nn.functional.pad(weight, (0, -x.shape[1] % 32, 0, -len(weight) % width))
    strips = padded.view(-1, width, padded.shape[1] // 2, 2).transpose(1, 2).contiguous()
    monkeypatch.setattr(torch.ops.mkldnn.data_ptr, "default", lambda _: strips)
    out = gemm._multiply_packed(x, weight, width)
    assert_near(out if bias is None else out + bias, wanted)


@pytest.mark.skipif(not torch.cpu._is_avx512_bf16_supported(), reason="needs BF16 instructions")
def test_weights_in_another_layout_are_left_to_onednn(monkeypatch):
    x, weight, bias, wanted = gemm_case(random.Random(0), 128, 64)
    linear = gemm.PackedLinear()
    monkeypatch.setattr(gemm, "_multiply_packed", lambda x, w, _: -gemm.packed_linear(x, w, None))
    assert_near(linear(x, linear.pack(weight), bias), wanted)
    assert not linear.strips


@seeded
def test_swiglu(kernels, seed, monkeypatch):
    rng = random.Random(seed)
    x = normal(rng.randint(1, 40), 2 * rng.randint(1, 1000), dtype=BF16) * rng.choice([1, 100])
    wanted = REFERENCE.activate(x.float(), SWIGLU)
    monkeypatch.setattr("aserve.kernels.activation.reference.activate", None)
    assert_near(kernels.activate(x, SWIGLU), wanted)


@seeded
def test_add_norm(kernels, seed):
    rng = random.Random(seed)
    tokens, size = rng.choice([1, 5, 40]), 16 * rng.randint(1, 40)
    x, residual = normal(2, tokens, size, dtype=BF16)
    norm = Norm(normal(size, dtype=rng.choice([BF16, torch.float32])), 0.1)
    arguments = x, rng.choice([None, residual]), norm
    got, wanted = kernels.add_norm(*arguments), REFERENCE.add_norm(*arguments)
    assert torch.equal(got.total, wanted.total)
    assert_near(got.plain, wanted.plain)


def test_a_nan_stays_one(kernels):
    x = normal(2, 16, dtype=BF16)
    x[0, 3] = torch.nan
    assert kernels.add_norm(x, x, Norm(x[1], 1e-5)).plain.isnan().sum(1).tolist() == [16, 0]


@seeded
def test_rope_write(kernels, seed):
    rng = random.Random(seed)
    kv_heads, group, size = rng.randint(1, 3), rng.randint(1, 4), rng.choice([16, 24, 80])
    batch, slots = scattered_batch([0, 70], [(5, rng.randint(1, 9))], 16, kv_heads)
    qkv = normal(len(batch.slots), (group + 2) * kv_heads * size, dtype=BF16)
    angles = rng.choice([None, normal(80, size), normal(80, size // 2)])
    norms = rng.choice([None, HeadNorms(*normal(2, size, dtype=BF16), 0.1)])
    ours, theirs = torch.zeros(2, slots, 2, kv_heads, size, dtype=BF16)
    got = kernels.rope_write(qkv.clone(), ours, angles, norms, batch)
    assert_near(got, REFERENCE.rope_write(qkv, theirs, angles, norms, batch))
    assert_near(ours, theirs)


@seeded
def test_attend(kernels, seed):
    rng = random.Random(seed)
    kv_heads, group, size = rng.randint(1, 3), rng.randint(1, 4), rng.choice([16, 80])
    decodes = rng.choices([0, 1, 19, 20, 300], k=seed % 4)
    batch, slots = scattered_batch(decodes or [7], [(5, 9)] * (seed % 2), 16, kv_heads)
    queries = normal(len(batch.slots), group * kv_heads, size, dtype=BF16)
    softmax = rng.choice([None, Softmax(normal(group * kv_heads)), Softmax(cap=1.5)])
    shared = normal(slots, 2, kv_heads, size, dtype=BF16), 0.3, rng.choice([None, 20])
    wanted = REFERENCE.attend(queries, *shared, replace(batch), softmax)
    assert_near(kernels.attend(queries, *shared, batch, softmax), wanted)


def test_sampling_picks_what_the_reference_picks(kernels):
    rng = random.Random(0)
    settings = [random_settings(rng) for _ in range(300)]
    logits = 2.5 * normal(300, 5000, dtype=BF16)
    logits[0, 40], logits[1] = torch.nan, -torch.inf
    settings[:2] = dict(temperature=1.0), dict(temperature=1.0)
    allowed = ints([rng.getrandbits(32) - 2**31 for _ in range(156)])
    got, wanted = (sample(each, logits, settings, 4990, allowed) for each in (kernels, REFERENCE))
    assert got[0] == wanted[0] and got[1].isnan().tolist() == [True] * 2 + [False] * 298
    assert torch.allclose(got[1][2:], wanted[1][2:])
    check_drafts_change_no_sample(kernels, seed=2)
