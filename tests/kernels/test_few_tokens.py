"""Each kernel for one or two tokens, against the references of the kernels that it stands for."""

import pytest
import torch

from aserve.kernels.activation.reference import SQUARED_RELU, SWIGLU, activate
from aserve.kernels.attention.reference import Softmax
from aserve.kernels.experts.reference import Choices
from aserve.kernels.gemm.reference import FP8, GemmInput, PendingNorm
from aserve.kernels.norm.reference import Norm
from aserve.kernels.rope.reference import HeadNorms
from aserve.kernels.suite import torch_kernels, triton_kernels
from tests.kernels.cases import (
    ACTIVATIONS,
    DTYPES,
    HALF,
    assert_near,
    ints,
    matrix_in,
    normal,
    scattered_batch,
)

REFERENCE, FEW = torch_kernels(), triton_kernels().few_tokens


def check_gemv(matrix, tokens, activation, adds=True):
    outputs, inputs = matrix.values.shape
    x, residual = normal(2, tokens, inputs, dtype=matrix.dtype)
    norm, bias = Norm(normal(inputs, dtype=x.dtype), 1e-5), normal(outputs, dtype=x.dtype)
    residual = residual if adds else None
    normed = REFERENCE.add_norm(x, residual, norm)
    plain, total = torch.full_like(x, torch.nan), torch.full_like(x, torch.nan) if adds else x
    pending = GemmInput(plain, pending=PendingNorm(x, residual, norm, total))
    got = FEW.gemv(pending, matrix, bias, activation)
    assert torch.equal(total, normed.total)
    assert_near(plain, normed.plain)
    wanted = REFERENCE.multiply(GemmInput(plain), matrix._replace(dtype=torch.float32), bias)
    assert_near(got, wanted if activation is None else activate(wanted, activation))
    assert_near(FEW.gemv(GemmInput(plain), matrix, bias, activation), got)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("tokens, adds", [(1, True), (1, False), (2, True)])
@pytest.mark.parametrize("outputs, inputs", [(70, 100), (130, 1024), (38, 4608)])
def test_a_gemv_runs_the_norm_before_it(dtype, tokens, adds, outputs, inputs):
    check_gemv(matrix_in("plain", outputs, inputs, dtype=dtype), tokens, None, adds)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("form, inputs", [("plain", 256), ("plain", 9000), ("fp8 weights", 4096)])
def test_a_gemv_runs_the_activation_after_it(activation, form, inputs):
    check_gemv(matrix_in(form, 70, inputs), 1, activation)


@pytest.mark.gpu  # the interpreter rounds to FP8 wrongly
@pytest.mark.parametrize("activation", [None, SWIGLU])
@pytest.mark.parametrize("form", ["fp8", "block fp8"])
@pytest.mark.parametrize("inputs", [384, 4096, 14336])
def test_a_gemv_quantizes_its_inputs_as_a_gemm_takes_them(activation, form, inputs):
    check_gemv(matrix_in(form, 270, inputs), 1, activation)


def check_attention(position, sizes, dtype, norms, turned, window=None, softmax=None, stored=None):
    heads, kv_heads, size, page_size = sizes
    batch, slots = scattered_batch([position], [], page_size, kv_heads, 12, window)
    batch.rotary_positions = ints([5])  # which need not be the place in the cache
    cache = normal(slots, 2, kv_heads, size).fill_(torch.nan)
    cache[batch.pieces[0].slots[:-1]] = normal(position, 2, kv_heads, size)
    cache, scale = cache.to(stored or dtype), 2 * size**-0.5
    qkv = normal(1, (heads + 2 * kv_heads) * size, dtype=dtype)
    angles, expected = normal(8, turned) / 2 if turned else None, cache.clone()
    got = FEW.attend(qkv, cache, angles, norms, scale, window, batch, softmax)
    scales = softmax and softmax.cache_scales
    queries = REFERENCE.rope_write(qkv, expected, angles, norms, batch, scales)
    assert torch.equal(cache.float().isnan(), expected.float().isnan())
    written = (each.float()[batch.slots] for each in (cache, expected))
    assert torch.allclose(*written, rtol=0.13 if stored else 0.01, atol=0.01)
    wanted = REFERENCE.attend(queries.float(), cache, scale, window, batch, softmax)
    assert_near(got, wanted.flatten(1))
    assert not batch.work.arrivals.any()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "sizes, normed, turned, window",
    [
        ((4, 2, 128, 128), True, 128, None),
        ((9, 3, 24, 16), False, 24, 300),
        ((3, 1, 48, 128), True, 12, 3),
        ((2, 2, 32, 128), False, 0, 1),
    ],
)
def test_a_lone_token_is_rotated_cached_and_attended(dtype, sizes, normed, turned, window):
    norms = HeadNorms(*normal(2, sizes[2], dtype=dtype), 1e-6) if normed else None
    for position in 0, 127, 128, 1300, 3000:
        check_attention(position, sizes, dtype, norms, turned, window)


@pytest.mark.parametrize("size, window, cap", [(64, 128, None), (256, None, 2.0), (512, 200, None)])
def test_a_lone_token_with_sinks_caps_and_normalized_values(size, window, cap):
    query, key, value = normal(3, size)
    norms, softmax = HeadNorms(query, key, 1e-6, value), Softmax(4 + normal(4), cap)
    for position in 0, 300:
        check_attention(position, (4, 2, size, 128), HALF, norms, size, window, softmax)


@pytest.mark.gpu  # the interpreter rounds to FP8 wrongly
def test_a_lone_token_with_a_scaled_fp8_cache():
    softmax = Softmax(cache_scales=torch.tensor([0.5, 3.0], device="cuda"))
    for position in 0, 300:
        check_attention(position, (8, 2, 128, 128), HALF, None, 128, None, softmax, FP8)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", [SWIGLU, SQUARED_RELU])
@pytest.mark.parametrize("experts, shared", [([3, 0, 2], 0), ([2, -1, 0, 4, 5], 2)])
def test_a_lone_tokens_experts(dtype, activation, experts, shared):
    shapes = ((1 + activation.gated) * 45, 70), (70, 45)
    stacks = [matrix_in("plain", 6, *shape, dtype=dtype) for shape in shapes]
    x, choices = normal(1, 70, dtype=dtype), Choices(ints([experts]), normal(1, len(experts)))
    wanted = REFERENCE.mix_experts(GemmInput(x), choices, *stacks, activation)
    assert_near(FEW.mix_experts(x, choices, *stacks, activation, shared), wanted)
