"""One matrix product for quantized linears and for experts, whatever form the weights have.

It computes the transpose, weights times rows. The tensor cores want 64 lines on the left but only 8
on the right, and take the left from registers, which is where narrow weights are expanded.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from aserve.kernels.activation.triton import quantize_rows
from aserve.kernels.dependent_launch import await_previous, dependent_launch
from aserve.kernels.gemm.gemv import is_skinny, multiply_skinny
from aserve.kernels.gemm.reference import FP8, GemmInput, Matrix
from aserve.kernels.norm import reference as norm


class Tiling(NamedTuple):
    rows: int
    columns: int
    depth: int  # in bytes of a row
    warps: int
    stages: int
    copy_engine: bool = False
    fold: int = 1  # parts of a line that count as lines, so that few outputs make enough programs


class Groups(NamedTuple):
    """Which expert multiplies which rows. A pair is a token and one of its choices."""

    pairs: int
    counts: Tensor | None  # by expert; None where `members` is just each pair's expert
    members: Tensor  # [experts, tokens]: each expert's pairs


# Each after the most tokens that take it. Past the last, torch multiplies what it can.
FEW_OUTPUTS = {
    8: Tiling(16, 64, 512, 4, 4, fold=2),
    16: Tiling(32, 64, 256, 4, 6, True, fold=2),
    64: Tiling(32, 64, 256, 4, 6, True),
    128: Tiling(64, 64, 256, 4, 4, True),
    256: Tiling(64, 128, 128, 4, 6, True),
}
MANY_OUTPUTS = {
    16: Tiling(16, 64, 512, 4, 4),
    32: Tiling(32, 64, 256, 4, 4, True),
    64: Tiling(64, 64, 128, 4, 6, True),
}
_FEW = 4096
_FLOAT32 = Tiling(16, 64, 128, 4, 4)  # without tensor cores, large tiles are very slow to compile
_LARGE = Tiling(128, 128, 128, 8, 4, True)


@triton.jit
def find_tile(counts, tile, EXPERTS: tl.constexpr, ROWS: tl.constexpr):
    """Whose it is, which is EXPERTS or more past the last, and how many of its pairs come first."""
    each = tl.arange(0, triton.next_power_of_2(EXPERTS))
    sizes = tl.cdiv(tl.load(counts + each, each < EXPERTS, 0), ROWS)
    before = tl.cumsum(sizes) <= tile
    return tl.sum(before.to(tl.int32)), (tile - tl.sum(tl.where(before, sizes, 0))) * ROWS


@triton.jit
def _expand_fp4(codes):
    """A code's bits, moved to their places in a float16, are its value over 2 ** 14."""
    codes = codes.to(tl.uint16)
    return ((codes & 7) << 9 | (codes & 8) << 12).to(tl.uint16).to(tl.float16, bitcast=True) * 16384


@triton.jit
def _accumulate(
    total, x, x_scale, weights, copier, blocks, first, lines, start,
    K: tl.constexpr, BLOCK: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Add the product of `x`, [DEPTH, rows], and these lines of the weights from `start` on."""
    packed: tl.constexpr = weights.dtype.element_ty == tl.uint8
    if packed:
        at = start // 2 + tl.arange(0, DEPTH // 2)[None, :]
        codes = tl.load(weights + lines * (K // 2) + at, at < K // 2, 0)
        at = start // BLOCK + tl.arange(0, DEPTH // BLOCK)[None, :]
        steps = tl.load(blocks + lines * (K // BLOCK) + at, at < K // BLOCK, 0.0).to(tl.float16)
        tile = tl.interleave(_expand_fp4(codes), _expand_fp4(codes >> 4))
        tile = tile.reshape(lines.shape[0], DEPTH // BLOCK, BLOCK) * steps[:, :, None]
        tile = tile.reshape(lines.shape[0], DEPTH)
    elif copier is not None:
        tile = copier.load([first, start])
    elif K % DEPTH == 0:
        tile = tl.load(weights + lines * K + start + tl.arange(0, DEPTH)[None, :])
    else:
        at = start + tl.arange(0, DEPTH)[None, :]
        tile = tl.load(weights + lines * K + at, at < K, 0.0)
    tile = tile.to(x.dtype)
    if x_scale is None and (packed or blocks is None):
        total = tl.dot(tile, x, total, input_precision="ieee")
    else:
        part = tl.dot(tile, x, input_precision="ieee")
        if blocks is not None:
            part *= tl.load(blocks + lines * ((K + BLOCK - 1) // BLOCK) + start // BLOCK)
        if x_scale is not None:
            part *= x_scale
        total += part
    return total


@triton.jit(do_not_specialize=["tokens"])
def _multiply(
    x, x_scales, weights, copier, scales, blocks, bias, out, out_scales, counts, members, tokens,
    N: tl.constexpr, K: tl.constexpr, EXPERTS: tl.constexpr, FAN: tl.constexpr, GATED: tl.constexpr,
    X_SCALES: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr, FOLD: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """FAN rows of `out` come from each of `x`. A row of `x` has one scale, or one each DEPTH."""
    await_previous(PDL)
    strips: tl.constexpr = (N + COLUMNS - 1) // COLUMNS
    tile, strip = tl.program_id(0) // strips, tl.program_id(0) % strips
    within = tl.arange(0, ROWS)
    if members is None:
        tiles = tl.cdiv(tokens, ROWS)  # neighbours share weights, which outgrow the L2 cache
        tile, strip, expert = tl.program_id(0) % tiles, tl.program_id(0) // tiles, 0
        real = tile * ROWS + within < tokens
        rows = tl.minimum(tile * ROWS + within, tokens - 1)
    elif counts is None:
        expert, real, rows = tl.load(members + tile), within == 0, tile + 0 * within
        if expert < 0:
            return
    else:
        expert, earlier = find_tile(counts, tile, EXPERTS, ROWS)
        if expert >= EXPERTS:
            return
        places = earlier + within
        count = tl.load(counts + expert)
        real = places < count
        rows = tl.load(members + expert * tokens + tl.minimum(places, count - 1))
    sources = (rows // FAN).to(tl.int64)[None, :]
    columns = strip * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    base = expert * (2 * N if GATED else N)
    first, lines = base + strip * COLUMNS, (base + tl.minimum(columns, N - 1)).to(tl.int64)
    total = tl.zeros((COLUMNS, ROWS), tl.float32)
    up = tl.zeros((COLUMNS, ROWS), tl.float32)
    for start in range(0, K, DEPTH):
        at = start + tl.arange(0, DEPTH)[:, None]
        if K % DEPTH == 0:
            part = tl.load(x + sources * K + at)
        else:
            part = tl.load(x + sources * K + at, at < K, 0.0)
        scale = tl.load(x_scales + sources * X_SCALES + start // DEPTH) if X_SCALES > 1 else None
        total = _accumulate(
            total, part, scale, weights, copier, blocks, first, lines, start, K, BLOCK, DEPTH
        )
        if GATED:
            up = _accumulate(
                up, part, scale, weights, copier, blocks, first + N, lines + N, start, K,
                BLOCK, DEPTH,
            )  # fmt: skip
    width: tl.constexpr = N // FOLD
    if FOLD > 1:  # keep each part of a line with the same part of a row, and add the parts
        total = tl.where(columns % FOLD == within[None, :] % FOLD, total, 0.0)
        total = total.reshape(COLUMNS // FOLD, FOLD, ROWS // FOLD, FOLD).sum(3).sum(1)
        rows = tile * (ROWS // FOLD) + tl.arange(0, ROWS // FOLD)
        columns = strip * (COLUMNS // FOLD) + tl.arange(0, COLUMNS // FOLD)[:, None]
        real, lines = rows < tokens // FOLD, tl.minimum(columns, width - 1)
        sources = tl.where(real, rows, 0)[None, :]
    if X_SCALES == 1:
        total *= tl.load(x_scales + sources)
        if GATED:
            up *= tl.load(x_scales + sources)
    if scales is not None:
        total *= tl.load(scales + lines)
        if GATED:
            up *= tl.load(scales + lines + N)
    if bias is not None:
        total += tl.load(bias + lines).to(tl.float32)
    if GATED:
        total *= tl.sigmoid(total) * up
    if out_scales is not None:
        peak = tl.max(tl.where(columns < N, tl.abs(total), 0.0), 0)
        step = tl.maximum(peak, norm.SMALLEST_PEAK) * (1 / norm.FP8_MAX)
        tl.store(out_scales + rows * strips + strip, step, real)
        total /= step[None, :]
    inside = real[None, :] & (columns < width)
    tl.store(out + rows.to(tl.int64)[None, :] * width + columns, total, inside)


def choose_tiling(tilings: dict[int, Tiling], rows: float) -> Tiling:
    return next((tiling for most, tiling in tilings.items() if rows <= most), _LARGE)


def launch(
    x: Tensor,
    x_scales: Tensor | None,
    matrix: Matrix,
    tiling: Tiling,
    *,
    bias: Tensor | None = None,
    groups: Groups | None = None,
    gated: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """The product and its scales. A gated one is SwiGLU's, in the form that weights take it."""
    if x.dtype == torch.float32:
        tiling = _FLOAT32
    weights, (rows, columns, depth, warps, stages, copies, fold) = matrix.values, tiling
    if x.shape[1] % (fold * matrix.block):
        fold = 1
    x, weights = (each.view(-1, each.shape[-1] // fold) for each in (x, weights))
    outputs, inputs = matrix.values.shape[-2] * fold // (1 + gated), x.shape[1]
    depth //= x.element_size()
    x_groups = 0 if x_scales is None else x_scales.shape[1]
    if x_groups > 1:
        depth = triton.next_power_of_2(triton.cdiv(inputs, x_groups))
    if x_groups > 1 or matrix.form == "block fp8":  # a second set of sums takes registers
        rows, depth = min(rows, 64), min(depth, matrix.block)
        stages = 6 if rows <= 32 and columns <= 64 else stages
    copier = None
    if copies and not matrix.packed and inputs * weights.element_size() % 16 == 0:
        copier = TensorDescriptor.from_tensor(weights, [columns, depth])
    count, counts, members = groups or (len(x), None, None)
    tokens, experts, tiles = len(x), 1, triton.cdiv(count, rows)
    if counts is not None and members is not None:
        experts, tokens = members.shape
        tiles = min(count, count // rows + experts)
    elif members is not None:
        tiles = count
    strips, narrow = triton.cdiv(outputs, columns), gated and matrix.fp8_inputs
    out = x.new_empty(count // fold, outputs // fold, dtype=FP8 if narrow else matrix.dtype)
    out_scales = x.new_empty(count, strips, dtype=torch.float32) if narrow else None
    _multiply[(tiles * strips,)](
        x, x_scales, weights, copier, matrix.scales, matrix.blocks, bias, out, out_scales, counts,
        members, tokens, outputs, inputs, experts, count // len(x), gated, x_groups, matrix.block,
        rows, columns, depth, fold, num_warps=warps, num_stages=stages, **dependent_launch(x),
    )  # fmt: skip
    return out, out_scales


def operands(x: GemmInput, matrix: Matrix) -> tuple[Tensor, Tensor | None]:
    """`x` in the form that the matrix takes, and its scales."""
    if matrix.fp8_inputs and x.fp8 is not None:
        return x.fp8, x.scales
    assert x.plain is not None
    plain = x.plain.contiguous()
    return quantize_rows(plain) if matrix.fp8_inputs else (plain, None)


def multiply(x: GemmInput, matrix: Matrix, bias: Tensor | None) -> Tensor:
    rows, scales = operands(x, matrix)
    if is_skinny(rows, matrix):
        return multiply_skinny(rows, scales, matrix, bias)
    weights = matrix.values
    tilings = FEW_OUTPUTS if len(weights) <= _FEW else MANY_OUTPUTS
    if (
        scales is not None
        and matrix.scales is not None
        and len(rows) > max(tilings)
        and rows.is_cuda
        and matrix.dtype == torch.bfloat16
        and not any(size % 16 for size in weights.shape)
    ):
        return torch._scaled_mm(
            rows, weights.T, scales, matrix.scales[None], bias, None, matrix.dtype, True
        )
    return launch(rows, scales, matrix, choose_tiling(tilings, len(rows)), bias=bias)[0]
