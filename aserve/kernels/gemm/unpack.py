"""From packed INT4 or NVFP4 to floats, in registers: for the tensor cores, or to widen a matrix.

No code is converted. Its bits, masked in place, are a tiny 16-bit float, and one packed FMA with a
huge step turns two of those into weights. Eight INT4 weights take nine instructions, or thirteen
with zero points of their own.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.activation.triton import activated
from aserve.kernels.constants import INTERPRETED
from aserve.kernels.dependent_launch import await_previous, dependent_launch
from aserve.kernels.gemm.packed_layout import PADDED_TO
from aserve.kernels.gemm.reference import Matrix

WIDENED = (16, 512, 4)  # the lines and inputs of a program, and its warps


class Codes(NamedTuple):
    """What a kernel has to know of a matrix's format."""

    fp4: bool
    covered: int  # the inputs of one word of `blocks`
    symmetric: bool

    @staticmethod
    def of(matrix: Matrix) -> "Codes":
        fp4 = matrix.format == "nvfp4"
        return Codes(fp4, 4 * matrix.block if fp4 else matrix.block, matrix.symmetric)


@triton.constexpr_function
def _assembly(bf16, scaled):
    kind = "bf16x2" if bf16 else "f16x2"
    second = f"mov.b32 s, {{$5, $5}}; mov.b32 o, 0x80008000; fma.rn.{kind} p, p, s, o; "
    return (
        "{.reg .b32 s, o, p; mov.b32 s, {$3, $3}; mov.b32 o, {$4, $4}; "
        f"fma.rn.{kind} p, $2, s, o; {second if scaled else ''}mov.b32 {{$0, $1}}, p;}}"
    )


@triton.jit
def _half(bits, DTYPE: tl.constexpr):
    if DTYPE.is_bf16():
        value = (bits << 16).to(tl.float32, bitcast=True)
    else:
        value = bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    return value


@triton.jit
def _widened(x):
    """The interpreter's own conversion gets subnormals wrong."""
    if x.dtype.is_bf16():
        x = _half(x.to(tl.uint16, bitcast=True).to(tl.uint32), x.dtype)
    return x.to(tl.float32)


@triton.jit
def _pair(bits, step, offset, factor=None):
    """Both halves of a word, times `step` plus `offset`, and then times `factor`, on a new axis.

    For float32, the halves are read as float16.
    """
    dtype: tl.constexpr = step.dtype
    if dtype.is_fp32() or INTERPRETED:
        both = tl.join(_half(bits, dtype), _half(bits >> 16, dtype))
        both = both * step.to(tl.float32).expand_dims(-1) + _widened(offset).expand_dims(-1)
        if factor is not None:
            both *= factor.to(tl.float32).expand_dims(-1)
        both = both.to(dtype)
    else:
        low, high = tl.inline_asm_elementwise(
            _assembly(dtype.is_bf16(), factor is not None), "=h,=h,r,h,h,h",
            [bits, step, offset, step if factor is None else factor], (step.dtype, step.dtype),
            True, 1,
        )  # fmt: skip
        both = tl.join(low, high)
    return both


@triton.jit
def _int4_pairs(words, blocks, SYMMETRIC: tl.constexpr, DTYPE: tl.constexpr):
    """Nibbles 0 and 1 of a half are linear in a subnormal's bits, so only 2 and 3 need a shift."""
    huge: tl.constexpr = 2.0**127 if DTYPE.is_bf16() else 2.0**15
    wide = (blocks & 0xFFFFFFF0).to(tl.float32, bitcast=True)
    if SYMMETRIC:
        step, sixteenth = (wide * huge).to(DTYPE), (wide * (huge / 16)).to(DTYPE)
        offset, factor = (wide * (-(2.0**-3) if DTYPE.is_bf16() else -(2.0**-6))).to(DTYPE), None
    else:
        # Unless it is 8, a zero point times a step is inexact, and would bias its whole group.
        step, sixteenth = tl.cast(1.0, DTYPE), tl.cast(1 / 16, DTYPE)
        half: tl.constexpr = tl.bfloat16 if DTYPE.is_bf16() else tl.float16
        offset = (blocks & 15 | 0x8000).to(tl.uint16).to(half, bitcast=True).to(DTYPE)
        factor = (wide * huge).to(DTYPE)
    return (
        _pair(words & 0x000F000F, step, offset, factor),
        _pair(words & 0x00F000F0, sixteenth, offset, factor),
        _pair(words >> 8 & 0x000F000F, step, offset, factor),
        _pair(words >> 8 & 0x00F000F0, sixteenth, offset, factor),
    )


@triton.jit
def _fp4_pair(words, blocks, NIBBLE: tl.constexpr, DTYPE: tl.constexpr):
    """A code's sign goes to a half's, and its other bits to the end of the exponent and beyond."""
    place: tl.constexpr = 6 if DTYPE.is_bf16() else 9
    shift: tl.constexpr = place - 4 * NIBBLE
    magnitudes = words << shift if shift >= 0 else words >> -shift
    bits = words << 12 - 4 * NIBBLE & 0x80008000 | magnitudes & 0x00070007 << place
    byte = blocks >> NIBBLE // 2 * 8 & 255
    if DTYPE.is_bf16():
        step = (byte * 16 + (224 << 7)).to(tl.uint16).to(DTYPE, bitcast=True)
    else:
        step = (byte << 7).to(tl.uint16).to(tl.float16, bitcast=True).to(DTYPE)
    return _pair(bits, step, tl.cast(0.0, DTYPE))


@triton.jit
def align(words, blocks, CODES: tl.constexpr):
    """A tile's words and blocks, in shapes that broadcast each step over its codes."""
    words, blocks = words.to(tl.uint32, bitcast=True), blocks.to(tl.uint32, bitcast=True)
    if CODES.fp4:
        blocks = tl.join(blocks, blocks >> 16).reshape(blocks.shape[0], 2 * blocks.shape[1])
    height: tl.constexpr = blocks.shape[0]
    count: tl.constexpr = blocks.shape[1]
    words = words.reshape(height, count, words.shape[1] // 4 // count, 4)
    return words, blocks.reshape(height, count, 1, 1)


@triton.jit
def unpack(words, blocks, CODES: tl.constexpr, DTYPE: tl.constexpr):
    """[lines, inputs], from the results of `align`. See `tile_scale`."""
    if CODES.fp4:
        a, b = _fp4_pair(words, blocks, 0, DTYPE), _fp4_pair(words, blocks, 1, DTYPE)
        c, d = _fp4_pair(words, blocks, 2, DTYPE), _fp4_pair(words, blocks, 3, DTYPE)
    else:
        a, b, c, d = _int4_pairs(words, blocks, CODES.symmetric, DTYPE)
    tile = tl.join(tl.join(a, c), tl.join(b, d)).permute(0, 1, 2, 5, 6, 3, 4)
    return tile.reshape(words.shape[0], 32 * words.shape[1] * words.shape[2])


@triton.jit
def load_tile(
    weights, blocks, lines, chunk, chunks, DEPTH: tl.constexpr, CODES: tl.constexpr,
    DTYPE: tl.constexpr,
):  # fmt: skip
    """[lines, DEPTH] of a matrix that is `chunks` such tiles wide. See `tile_scale`.

    Triton loads the words straight into the tensor cores' layout only if all that follows is made
    of loads, constants and views. With a `tl.arange`, the tile would pass through shared memory.
    """
    covered: tl.constexpr = CODES.covered
    count: tl.constexpr = max(DEPTH // covered, 1)
    at = (lines * chunks + chunk) * (DEPTH // 8) + tl.arange(0, DEPTH // 8)[None, :]
    words = tl.load(weights + at)
    at = (lines * chunks + chunk) * count // max(covered // DEPTH, 1) + tl.arange(0, count)[None, :]
    words, packed = align(words, tl.load(blocks + at), CODES)
    return unpack(words, packed, CODES, DTYPE)


@triton.jit
def tile_scale(scales, CODES: tl.constexpr, DTYPE: tl.constexpr):
    """What turns lines of `load_tile` into weights: their scales, and a power of two."""
    return tl.load(scales) * (0.25 if CODES.fp4 else 2.0**6 if DTYPE.is_bf16() else 2.0**9)


@triton.jit
def paired_lines(first, each, outputs, HALVES: tl.constexpr):
    """The matrix's line for `each` line of a strip that starts at the output `first`.

    Eight gates alternate with their eight ups: a thread's accumulators then hold both of a pair.
    """
    column = tl.minimum(first + each // (8 * HALVES) * 8 + each % 8, outputs - 1)
    return each // 8 % HALVES * outputs + column


@triton.jit
def finish(total, bias, lines, ACTIVATION: tl.constexpr):
    """Add the bias to the sums of these `paired_lines`, and activate them."""
    height: tl.constexpr = total.shape[0]
    if bias is not None:
        total += tl.load(bias + lines).to(tl.float32)
    if ACTIVATION is not None and ACTIVATION.gated:
        gate, up = total.reshape(height // 16, 2, 8, total.shape[1]).permute(0, 2, 3, 1).split()
        total = activated(gate, up, ACTIVATION).reshape(height // 2, total.shape[1])
    elif ACTIVATION is not None:
        total = activated(total, total, ACTIVATION)
    return total


@triton.jit
def _widen(
    weights, scales, blocks, out, outputs, chunks, LINES: tl.constexpr, DEPTH: tl.constexpr,
    CODES: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    chunk, strip = tl.program_id(0) % chunks, tl.program_id(0) // chunks
    lines = tl.minimum(strip * LINES + tl.arange(0, LINES)[:, None], outputs - 1)
    tile = load_tile(weights, blocks, lines, chunk, chunks, DEPTH, CODES, tl.float32)
    tile *= tile_scale(scales + lines, CODES, tl.float32)
    await_previous(PDL)  # an earlier kernel may still read the memory that `out` has taken over
    at = (lines * chunks + chunk).to(tl.int64) * DEPTH + tl.arange(0, DEPTH)[None, :]
    tl.store(out + at, tile)


def fit_depth(matrix: Matrix, depth: int) -> tuple[int, int]:
    """The largest depth up to this one that divides the padded inputs, and how many times."""
    padded = 8 * matrix.values.shape[-1]
    while depth > PADDED_TO and padded % depth:
        depth //= 2
    return depth, padded // depth


def widen(matrix: Matrix, dtype: torch.dtype) -> Tensor:
    """The weights as floats, with their columns in the matrix's order and with its padding."""
    (lines, depth, warps), outputs = WIDENED, len(matrix.values)
    depth, chunks = fit_depth(matrix, depth)
    out = matrix.values.new_empty(outputs, depth * chunks, dtype=dtype)
    _widen[(triton.cdiv(outputs, lines) * chunks,)](
        matrix.values, matrix.scales, matrix.blocks, out, outputs, chunks, lines, depth,
        Codes.of(matrix), num_warps=warps, **dependent_launch(out),
    )  # fmt: skip
    return out
