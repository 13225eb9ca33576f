"""Each kernel for one or two tokens, against the references of the kernels that it stands for."""

import pytest
import torch

from aserve.kernels.activation.reference import SQUARED_RELU, SWIGLU, activate
from aserve.kernels.attention.reference import Softmax
from aserve.kernels.experts.reference import Choices
from aserve.kernels.gemm.gemv import gemv
from aserve.kernels.gemm.reference import FP8, GemmInput, PendingNorm
from aserve.kernels.gemm.ring_gemv import fits_ring, ring_gemv
from aserve.kernels.hardware import runs_gluon
from aserve.kernels.norm.reference import Norm, quantize_rows
from aserve.kernels.rope.reference import HeadNorms
from aserve.kernels.suite import torch_kernels, triton_kernels
from tests.kernels.cases import (
    ACTIVATIONS,
    DEVICE,
    DTYPES,
    HALF,
    assert_near,
    ints,
    matrix_in,
    normal,
    scattered_batch,
)

REFERENCE, FEW = torch_kernels(), triton_kernels().few_tokens
on_hopper = pytest.mark.skipif(not runs_gluon(torch.device(DEVICE)), reason="needs Gluon on Hopper")


def check_gemv(matrix, tokens, activation, adds=True, kernel=gemv):
    outputs, inputs = matrix.values.shape
    x, residual = normal(2, tokens, inputs, dtype=matrix.dtype)
    norm, bias = Norm(normal(inputs, dtype=x.dtype), 1e-5), normal(outputs, dtype=x.dtype)
    residual = residual if adds else None
    normed = REFERENCE.add_norm(x, residual, norm)
    plain, total = torch.full_like(x, torch.nan), torch.full_like(x, torch.nan) if adds else x
    pending = GemmInput(plain, pending=PendingNorm(x, residual, norm, total))
    got = kernel(pending, matrix, bias, activation)
    assert torch.equal(total, normed.total)
    assert_near(plain, normed.plain)
    wanted = REFERENCE.multiply(GemmInput(plain), matrix._replace(dtype=torch.float32), bias)
    assert_near(got, wanted if activation is None else activate(wanted, activation))
    assert_near(kernel(GemmInput(plain), matrix, bias, activation), got)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("tokens, adds", [(1, True), (1, False), (2, True)])
@pytest.mark.parametrize("outputs, inputs", [(70, 100), (130, 1024), (38, 4608)])
def test_a_gemv_runs_the_norm_before_it(dtype, tokens, adds, outputs, inputs):
    check_gemv(matrix_in("plain", outputs, inputs, dtype=dtype), tokens, None, adds)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("form, inputs", [("plain", 256), ("plain", 9000), ("fp8 weights", 4096)])
def test_a_gemv_runs_the_activation_after_it(activation, form, inputs):
    check_gemv(matrix_in(form, 70, inputs), 1, activation)


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize(
    "form, outputs, inputs, dtype, activation, adds",
    [
        ("plain", 5, 64, torch.float16, SQUARED_RELU, False),
        ("plain", 6150, 1600, torch.bfloat16, SWIGLU, True),  # the ring goes round
        ("plain", 150_001, 64, torch.bfloat16, None, True),  # more than 64 turns' biases
        ("fp8", 6150, 4096, torch.bfloat16, SWIGLU, True),
        ("fp8", 1100, 14464, torch.bfloat16, None, True),
    ],
)
def test_the_ring(form, outputs, inputs, dtype, activation, adds):
    matrix = matrix_in(form, outputs, inputs, dtype=dtype)
    assert fits_ring(normal(1, inputs, dtype=dtype), matrix)
    check_gemv(matrix, 1, activation, adds, ring_gemv)


@pytest.mark.gpu
@on_hopper
def test_the_ring_takes_inputs_that_are_already_quantized():
    x, matrix = GemmInput(None, *quantize_rows(normal(1, 384))), matrix_in("fp8", 70, 384)
    assert_near(ring_gemv(x, matrix, None, None), REFERENCE.multiply(x, matrix, None))


def check_attention(position, sizes, dtype, norms, turned, window=None, softmax=None, stored=None):
    heads, kv_heads, size, page_size = sizes
    # The host lists the work for a later position, as it does when it knows only a bound.
    bound = position | 127
    batch, slots = scattered_batch([bound], [], page_size, kv_heads, 12, window and window + 127)
    piece = batch.pieces[0]
    piece.slots = piece.slots[: position + 1]
    batch.positions, batch.slots = ints([position]), piece.slots[-1:].int()
    batch.rotary_positions = ints([5])  # which need not be the place in the cache
    cache = normal(slots, 2, kv_heads, size).fill_(torch.nan)
    cache[piece.slots[:-1]] = normal(position, 2, kv_heads, size)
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
        ((24, 1, 128, 128), False, 128, 200),  # too many heads for one launch
    ],
)
def test_a_lone_token_is_rotated_cached_and_attended(dtype, sizes, normed, turned, window):
    norms = HeadNorms(*normal(2, sizes[2], dtype=dtype), 1e-6) if normed else None
    for position in 0, 127, 128, 1300:
        check_attention(position, sizes, dtype, norms, turned, window)


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("size, window, cap", [(64, 128, None), (256, None, 2.0), (512, 200, None)])
def test_a_lone_token_with_sinks_caps_and_normalized_values(dtype, size, window, cap):
    query, key, value = normal(3, size)
    norms, softmax = HeadNorms(query, key, 1e-6, value), Softmax(4 + normal(4), cap)
    for position in 0, 300:
        check_attention(position, (4, 2, size, 128), dtype, norms, size, window, softmax)


@pytest.mark.gpu  # the interpreter rounds to FP8 wrongly
def test_a_lone_token_with_a_scaled_fp8_cache():
    softmax = Softmax(cache_scales=torch.tensor([0.5, 3.0], device="cuda"))
    for position in 0, 300:
        check_attention(position, (8, 2, 128, 128), HALF, None, 128, None, softmax, FP8)


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize(
    "activation, experts, shared", [(SQUARED_RELU, [3, 0, 2], 0), (SWIGLU, [2, -1, 0, 4, 5], 2)]
)
def test_a_lone_tokens_experts(activation, experts, shared):
    hidden, inner, dtype = 1600, 1408, torch.bfloat16
    shapes = ((1 + activation.gated) * inner, hidden), (hidden, inner)
    stacks = [matrix_in("plain", 6, *shape, dtype=dtype) for shape in shapes]
    x, choices = normal(1, hidden, dtype=dtype), Choices(ints([experts]), normal(1, len(experts)))
    assert FEW.fits_experts(x, choices, *stacks)
    wanted = REFERENCE.mix_experts(GemmInput(x), choices, *stacks, activation)
    assert_near(FEW.mix_experts(x, choices, *stacks, activation, shared), wanted)
