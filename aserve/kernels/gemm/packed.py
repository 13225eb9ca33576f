"""GEMMs with packed INT4 or NVFP4 weights, for linears and for experts.

As in `triton`, the kernel computes weights times activations, the transposed output, so that the
tensor cores take the weights from the registers in which they were unpacked. On Hopper, linears
go to `packed_hopper` instead, if their sizes allow.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from aserve.kernels.activation.reference import Activation
from aserve.kernels.dependent_launch import await_previous, dependent_launch
from aserve.kernels.gemm.expert_groups import ExpertGroups, find_tile
from aserve.kernels.gemm.int4_gemv import int4_gemv
from aserve.kernels.gemm.packed_hopper import fits_hopper, multiply_hopper
from aserve.kernels.gemm.reference import Matrix
from aserve.kernels.gemm.split_k import add_splits
from aserve.kernels.gemm.unpack import (
    Codes,
    finish,
    fit_depth,
    load_tile,
    paired_lines,
    tile_scale,
    widen,
)
from aserve.kernels.hardware import fits_large_tiles, fitted, multiprocessors, unpacked_strip


class PackedTiling(NamedTuple):
    rows: int  # tokens
    lines: int  # of the weights, gates and ups alike
    depth: int  # inputs
    warps: int
    stages: int
    fill: int = 0  # split-K makes up to so many programs for each multiprocessor
    tma: bool = False  # whether the Tensor Memory Accelerator loads the activations


# By the largest number of tokens, of a step or of the average expert. Each strip of lines reads all
# activations from the L2 cache, and they outweigh its weights, so strips are as tall as can be.
FEW_OUTPUTS = {
    16: PackedTiling(16, 64, 256, 4, 4, 4),
    32: PackedTiling(32, 128, 128, 4, 4, 2),
    64: PackedTiling(64, 128, 128, 4, 4, 2, True),
    1 << 31: PackedTiling(128, 128, 64, 4, 5, 2, True),
}
MANY_OUTPUTS = {
    16: PackedTiling(16, 64, 256, 4, 4),
    32: PackedTiling(32, 128, 128, 4, 4),
    64: PackedTiling(64, 128, 128, 4, 4, 0, True),
    1 << 31: PackedTiling(128, 128, 64, 4, 5, 0, True),
}
EXPERTS = {
    10: PackedTiling(16, 64, 256, 4, 4),
    24: PackedTiling(32, 128, 128, 4, 4),
    80: PackedTiling(64, 128, 128, 4, 3),
    1 << 31: PackedTiling(128, 256, 128, 8, 3),
}
FEW = 8192  # lines
# From so many tokens on, it pays to widen the whole matrix and then multiply at the full rate.
WIDEN_FROM, WIDEN_FP4_ON_HOPPER_FROM = 513, 1280
_MODEST = PackedTiling(64, 128, 128, 4, 3, 2)  # fits the shared memory of any GPU
_FLOAT32 = PackedTiling(16, 32, 128, 4, 2)  # without tensor cores, large tiles are slow to compile
_LEAST_SPLIT = 512  # inputs
_BLOCK, _GATHERED_ROWS = 512, 4


@triton.jit
def _find_rows(counts, members, tile, tokens, COUNT: tl.constexpr, ROWS: tl.constexpr):
    """The tile's expert, or -1 if it has none, its rows of the output, and which are real."""
    within = tl.arange(0, ROWS)
    if members is None:
        expert, rows = 0, tile * ROWS + within
        real = rows < tokens
    elif counts is None:
        expert, rows, real = tl.load(members + tile), tile + 0 * within, within == 0
    else:
        expert, earlier = find_tile(counts, tile, COUNT, ROWS)
        real = earlier + within < tl.load(counts + expert, expert < COUNT, 0)
        rows = tl.load(members + expert * tokens + earlier + within, real, 0)
        expert = tl.where(expert < COUNT, expert, -1)
    return expert, rows, real


@triton.jit(do_not_specialize=["tokens", "chunks"])
def _multiply_packed(
    x, descriptor, matrix, out, groups, tokens, outputs, inputs, chunks,
    COUNT: tl.constexpr, FAN_OUT: tl.constexpr, RAGGED: tl.constexpr, CODES: tl.constexpr,
    TILE: tl.constexpr, ACTIVATION: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """The grid's second axis splits the inputs, and each split has its own slice of `out`."""
    weights, scales, blocks, bias = matrix
    counts, members = groups
    ROWS: tl.constexpr = TILE.rows
    LINES: tl.constexpr = TILE.lines
    DEPTH: tl.constexpr = TILE.depth
    DTYPE: tl.constexpr = x.dtype.element_ty
    halves: tl.constexpr = 2 if ACTIVATION is not None and ACTIVATION.gated else 1
    width: tl.constexpr = LINES // halves
    if members is None:
        tiles = tl.cdiv(tokens, ROWS)  # neighbours share weights, which outgrow the L2 cache
        tile, strip = tl.program_id(0) % tiles, tl.program_id(0) // tiles
    else:
        strips = tl.cdiv(outputs, width)
        tile, strip = tl.program_id(0) // strips, tl.program_id(0) % strips
    await_previous(PDL)
    expert, rows, real = _find_rows(counts, members, tile, tokens, COUNT, ROWS)
    if expert < 0:
        return
    lines = paired_lines(strip * width, tl.arange(0, LINES)[:, None], outputs, halves)
    first = tl.cast(expert, tl.int64) * halves * outputs
    weights += first * chunks * (DEPTH // 8)
    blocks += first * (chunks * DEPTH // CODES.covered)
    x += (rows // FAN_OUT).to(tl.int64)[None, :] * inputs
    scale = tile_scale(scales + first + lines, CODES, DTYPE)
    split, splits = tl.program_id(1), tl.num_programs(1)
    total = tl.zeros((LINES, ROWS), tl.float32)
    for chunk in range(split * chunks // splits, (split + 1) * chunks // splits):
        if descriptor is not None:
            part = descriptor.load([tile * ROWS, chunk * DEPTH]).T
        else:
            at = chunk * DEPTH + tl.arange(0, DEPTH)[:, None]
            part = tl.load(x + at, real[None, :] & (at < inputs) if RAGGED else real[None, :], 0.0)
        unpacked = load_tile(weights, blocks, lines, chunk, chunks, DEPTH, CODES, DTYPE)
        total = tl.dot(unpacked, part, total, input_precision="ieee")
    total = finish(total * scale, bias, first + lines, ACTIVATION)
    columns = strip * width + tl.arange(0, width)[:, None]
    out += (split * tokens + rows).to(tl.int64)[None, :] * outputs + columns
    tl.store(out, total, real[None, :] & (columns < outputs))


@triton.jit(do_not_specialize=["tokens"])
def _gather_inputs(
    x, order, out, groups, tokens, inputs, width, COUNT: tl.constexpr, FAN_OUT: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    await_previous(PDL)
    expert, rows, real = _find_rows(groups[0], groups[1], tl.program_id(0), tokens, COUNT, ROWS)
    if expert < 0:
        return
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    sources = tl.load(order + expert * width + columns, columns < width, -1)
    rows, real = rows.to(tl.int64)[:, None], real[:, None]
    values = tl.load(x + rows // FAN_OUT * inputs + sources, real & (sources >= 0), 0.0)
    tl.store(out + rows * width + columns, values, real & (columns < width))


def _tiles(x: Tensor, groups: ExpertGroups | None, rows: int) -> tuple[int, int, int]:
    """How many tiles of rows there can be, and the tokens and experts that `_find_rows` takes."""
    if groups is None:
        return triton.cdiv(len(x), rows), len(x), 1
    if groups.counts is None:
        return groups.pairs, 1, 1
    experts, tokens = groups.members.shape
    return min(groups.pairs, groups.pairs // rows + experts), tokens, experts


def _in_order(x: Tensor, matrix: Matrix, groups: ExpertGroups | None = None) -> Tensor:
    """The inputs in the order of the matrix's columns. Each expert may have its own."""
    if matrix.order is None:
        return x
    count, counts, members = groups or (len(x), None, None)
    out = x.new_empty(count, matrix.order.shape[-1])
    tiles, tokens, experts = _tiles(x, groups, _GATHERED_ROWS)
    _gather_inputs[(tiles, triton.cdiv(out.shape[1], _BLOCK))](
        x, matrix.order, out, (counts, members), tokens, x.shape[1], out.shape[1], experts,
        count // len(x), _GATHERED_ROWS, _BLOCK, **dependent_launch(x),
    )  # fmt: skip
    return out


def _choose_tiling(x: Tensor, matrix: Matrix, groups: ExpertGroups | None) -> PackedTiling:
    if x.dtype == torch.float32:
        return _FLOAT32
    tilings, rows = FEW_OUTPUTS if len(matrix.values) <= FEW else MANY_OUTPUTS, float(len(x))
    if groups is not None:
        tilings, rows = EXPERTS, groups.pairs / len(matrix.values)
    tiling = next(tiling for most, tiling in tilings.items() if rows <= most)
    if tiling.rows >= _MODEST.rows and not fits_large_tiles(x.device):
        return _MODEST
    lines, warps = unpacked_strip(x.device, tiling.lines, tiling.warps)
    return tiling._replace(lines=lines, warps=warps)


def multiply_packed(
    x: Tensor,
    matrix: Matrix,
    bias: Tensor | None = None,
    activation: Activation | None = None,
    groups: ExpertGroups | None = None,
) -> Tensor:
    """With `groups`, the output has a row for each pair of a token and an expert."""
    if groups is None and activation is None and widens(x, matrix):
        return F.linear(*widened(x, matrix), bias)
    x = _in_order(x, matrix, groups)
    if groups is None and len(x) == 1 and x.element_size() == 2:
        return int4_gemv(x, matrix, bias, activation)
    if groups is None and fits_hopper(x, matrix):
        return multiply_hopper(x, matrix, bias, activation)
    tiling, lines = _choose_tiling(x, matrix, groups), matrix.values.shape[-2]
    depth, chunks = fit_depth(matrix, tiling.depth)
    count, counts, members = groups or (len(x), None, None)
    tiles, tokens, experts = _tiles(x, groups, tiling.rows)
    programs, splits = tiles * triton.cdiv(lines, tiling.lines), 1
    if groups is None and activation is None:
        wanted = tiling.fill * multiprocessors(x.device) // programs
        splits = max(min(wanted, depth * chunks // max(depth, _LEAST_SPLIT)), 1)
    out = x.new_empty(count, lines // 2 if activation and activation.gated else lines)
    parts = out if splits == 1 else x.new_empty(splits, *out.shape, dtype=torch.float32)
    descriptor = None
    if tiling.tma and x.shape[1] % 8 == 0:
        descriptor = TensorDescriptor.from_tensor(x, [tiling.rows, depth])
    fitted(_multiply_packed, (programs, splits), x.device)(
        x, descriptor, (matrix.values, matrix.scales, matrix.blocks, bias if splits == 1 else None),
        parts, (counts, members), tokens, out.shape[1], x.shape[1], chunks, experts,
        count // len(x), x.shape[1] != depth * chunks, Codes.of(matrix),
        PackedTiling(tiling.rows, tiling.lines, depth, 0, 0), activation, num_warps=tiling.warps,
        num_stages=tiling.stages, **dependent_launch(x),
    )  # fmt: skip
    return out if splits == 1 else add_splits(parts, bias, out)


def widens(x: Tensor, matrix: Matrix) -> bool:
    if fits_hopper(x, matrix):  # unpacking INT4 hides behind the products, but FP4 takes longer
        return matrix.format == "nvfp4" and len(x) >= WIDEN_FP4_ON_HOPPER_FROM
    return len(x) >= WIDEN_FROM


def widened(x: Tensor, matrix: Matrix) -> tuple[Tensor, Tensor]:
    """The operands of an unquantized GEMM with the same result."""
    x = _in_order(x, matrix)
    return x, widen(matrix, x.dtype)[:, : x.shape[1]]
