"""The kernels of INT4 and NVFP4 weights."""

import pytest
import torch
import triton
import triton.language as tl

from aserve.kernels.activation.reference import SQUARED_RELU, SWIGLU
from aserve.kernels.gemm import packed
from aserve.kernels.gemm.packed_layout import arrange_int4, arrange_nvfp4
from aserve.kernels.gemm.reference import FP8, GemmInput, Matrix, dequantize
from aserve.kernels.gemm.unpack import Codes, load_tile, tile_scale, widen
from aserve.kernels.gemm.unquantized import activated_packed
from aserve.layers.loader import join
from tests.kernels.cases import DEVICE, DTYPES, HALF, assert_near, matrix_in, normal
from tests.kernels.test_experts import REFERENCE, TRITON, case


def scattered(outputs, inputs, seed):
    """Groups of uneven sizes, as one rank holds them under an activation order."""
    groups = torch.randint(3, (inputs,), generator=torch.Generator().manual_seed(seed))
    codes = (1e4 * normal(outputs + seed, inputs)[seed:]).int().to(torch.uint8) % 16
    steps = (normal(outputs, 3).abs() + 0.5) / 8 / inputs**0.5
    *parts, order = arrange_int4(codes, steps, codes[:, :3], groups)
    return Matrix("int4", *parts, HALF, inputs=inputs, order=order)


def check(matrix, tokens):
    x = normal(tokens, matrix.inputs, dtype=matrix.dtype)
    arguments = GemmInput(x), matrix, normal(len(matrix.values), dtype=matrix.dtype)
    assert_near(TRITON.multiply(*arguments), REFERENCE.multiply(*arguments))


@pytest.mark.parametrize("tokens", [1, 11, 20, 40, 130, 600])
@pytest.mark.parametrize(("form", "inputs"), [("int4 128 symmetric", 256), ("int4 32", 268)])
def test_multiply(form, inputs, tokens):
    check(matrix_in(form, 44, inputs), tokens)


@pytest.mark.parametrize("inputs", [48, 1664])
def test_the_gemv_looks_up_fp4_codes(inputs):
    check(matrix_in("nvfp4", 20, inputs), 1)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("form", ["int4 64", "int4 128 symmetric", "nvfp4"])
def test_each_dtype_with_split_inputs(form, dtype):
    check(matrix_in(form, 24, 1664, dtype=dtype), 3)


@pytest.mark.parametrize("tokens", [1, 5, 9])
def test_inputs_are_gathered_into_their_groups(tokens, monkeypatch):
    monkeypatch.setattr(packed, "WIDEN_FROM", 9)
    check(scattered(24, 200, 0), tokens)


@pytest.mark.parametrize("tokens", [1, 7, 9])
@pytest.mark.parametrize("activation", [SWIGLU, SQUARED_RELU])
def test_the_activation_is_fused(activation, tokens, monkeypatch):
    monkeypatch.setattr(packed, "WIDEN_FROM", 9)
    matrix, x = matrix_in("int4 128", 76, 256), normal(tokens, 256, dtype=HALF)
    wanted = REFERENCE.activate(x.float() @ dequantize(matrix).T, activation)
    assert_near(activated_packed(x, matrix, activation), wanted)


@pytest.mark.parametrize("form", ["int4 128", "int4 128 symmetric"])
def test_zero_points_leave_no_bias_for_positive_inputs_to_add_up(form):
    """Weights at their zero point must be zero, as a squared ReLU's outputs would show."""
    matrix, x = matrix_in(form, 16, 256), GemmInput(normal(4, 256, dtype=HALF).abs())
    zeros = (matrix.blocks & 15).repeat_interleave(16, dim=1)
    assert not TRITON.multiply(x, matrix._replace(values=zeros * 0x11111111), None).any()


def test_the_gemv_keeps_small_inputs_beside_outliers():
    matrix, x = matrix_in("int4 128", 16, 4224), normal(1, 4224, dtype=HALF)
    x[0, ::500] *= 1000
    x[0, 64:128] = 0
    assert_near(TRITON.multiply(GemmInput(x), matrix, None), x.float() @ dequantize(matrix).T)


@pytest.mark.parametrize("tokens", [1, 9, pytest.param(700, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("ordered", [False, True])
def test_mix_experts(ordered, tokens):
    """Against float32: in BF16, the reference's own worst token is as far off as the bound."""
    inner = 48 if tokens < 700 else 176  # the worst of many tokens needs longer sums
    x, choices, *stacks, activation = case("int4 64", tokens, inner=inner)
    if ordered:
        shapes = (2 * inner, 160), (160, inner)
        stacks = [join([scattered(*s, n) for n in range(5)], torch.stack) for s in shapes]
    stacks = [s._replace(bias=normal(*s.scales.shape, dtype=HALF)) for s in stacks]
    exact = [stack._replace(dtype=torch.float32) for stack in stacks]
    wanted = REFERENCE.mix_experts(GemmInput(x.plain.float()), choices, *exact, activation)
    assert_near(TRITON.mix_experts(x, choices, *stacks, activation), wanted)


@triton.jit
def _store_tile(weights, scales, blocks, out, CODES: tl.constexpr):
    lines = tl.arange(0, 16)[:, None]
    tile = load_tile(weights, blocks, lines, 0, 1, 128, CODES, tl.bfloat16).to(tl.float32)
    at = out + lines * 128 + tl.arange(0, 128)[None, :]
    tl.store(at, tile * tile_scale(scales + lines, CODES, tl.bfloat16))


@pytest.mark.parametrize("form", ["int4 32", "int4 64 symmetric", "nvfp4"])
def test_unpacking_into_bfloat16(form):
    """Its bits lie elsewhere than float16's, and the interpreter cannot multiply it."""
    matrix, out = matrix_in(form, 16, 128), normal(16, 128)
    _store_tile[(1,)](*matrix[1:4], out, Codes.of(matrix))
    wanted = dequantize(matrix)  # the bound allows for the interpreter, which truncates
    assert ((out - wanted).norm(dim=1) < 0.02 * wanted.norm(dim=1)).all()


def test_nvfp4_keeps_every_code_and_step():
    steps = torch.arange(127, device=DEVICE).to(torch.uint8).view(FP8)[None]
    codes = torch.arange(16, device=DEVICE).to(torch.uint8).repeat(1, 127)
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=DEVICE)
    wanted = (steps.float()[..., None] * torch.cat([values, -values])).flatten(1)
    matrix = Matrix("nvfp4", *arrange_nvfp4(codes, steps, values[2:3]), HALF, inputs=16 * 127)
    assert torch.equal(dequantize(matrix), wanted)
    assert torch.equal(widen(matrix, torch.float32)[:, : matrix.inputs], wanted)


@pytest.mark.gpu
@pytest.mark.parametrize(("outputs", "inputs"), [(4096, 14336), (28672, 4096)])
@pytest.mark.parametrize("form", ["int4 128", "int4 128 symmetric", "nvfp4"])
def test_full_width(form, outputs, inputs):
    """Long pipelined loops, and the instructions that the interpreter lacks."""
    matrix = matrix_in(form, outputs, inputs)
    for tokens in 1, 8, 24, 64, 200, 1100, packed.WIDEN_FP4_ON_HOPPER_FROM:
        x = GemmInput(normal(tokens, inputs, dtype=HALF))
        got = TRITON.multiply(x, matrix, None)
        assert_near(got, REFERENCE.multiply(x, matrix, None))
        assert all(torch.equal(TRITON.multiply(x, matrix, None), got) for _ in range(10))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("form", "dtype", "activation"),
    [
        ("int4 32", torch.bfloat16, None),
        ("int4 64", torch.float16, SWIGLU),
        ("nvfp4", torch.float16, SQUARED_RELU),
    ],
)
def test_ragged_tiles_shared_among_programs(form, dtype, activation):
    """On Hopper: a lone chunk, few tiles, and several waves and bands with some tiles left over."""
    for outputs, inputs, tokens in (240, 48, 100), (4128, 2320, 137), (4128, 2320, 2200):
        matrix = matrix_in(form, outputs, inputs, dtype=dtype)
        x, bias = normal(tokens, inputs, dtype=dtype), normal(outputs, dtype=dtype)
        wanted = x.float() @ dequantize(matrix).T + bias
        wanted = REFERENCE.activate(wanted, activation) if activation else wanted
        assert_near(packed.multiply_packed(x, matrix, bias, activation), wanted)
