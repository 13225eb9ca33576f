"""GEMV: a GEMM for one or two tokens, which takes as long as reading the weights.

A program holds a few whole rows of the weights in registers. No kernel writes weights, so it loads
them before it waits for the previous kernel, and memory stays busy while small kernels run.

A launch costs as much as reading several megabytes. So each program repeats a pending norm, and
applies the activation that follows the GEMV.
"""

# Kernels grow tuples, which Triton cannot annotate.
# mypy: disable-error-code="assignment"

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.activation.reference import Activation
from aserve.kernels.activation.triton import activated
from aserve.kernels.dependent_launch import await_previous, dependent_launch
from aserve.kernels.gemm.reference import GemmInput, Matrix
from aserve.kernels.gemm.skinny import fits_skinny, skinny
from aserve.kernels.norm.triton import run_pending_norm

_LONGEST_LINE = 32768
_RUN = tl.constexpr(16)  # FP8 weights in one load of a thread


class GemvTiling(NamedTuple):
    lines: int  # of the weights, in a tile
    warps: int
    tiles: int  # that a program takes in turn


class _Shape(NamedTuple):
    outputs: int
    inputs: int
    tokens: int
    group: int  # outputs that share their inputs
    block: int  # inputs that share a scale of the weights, or 0
    gated: bool
    lines: int


@triton.jit
def _load_tile(matrix, first, SHAPE: tl.constexpr):
    """The lines for the outputs from `first` on, with their scales and biases."""
    weights, scales, blocks, bias = matrix
    N: tl.constexpr = SHAPE.outputs
    K: tl.constexpr = SHAPE.inputs
    each = tl.arange(0, SHAPE.lines)
    if SHAPE.gated:  # each gate is followed by its up
        lines = tl.minimum(first + each // 2, N - 1) + each % 2 * N
    else:
        lines = tl.minimum(first + each, N - 1)
    columns = tl.arange(0, triton.next_power_of_2(K))[None, :]
    at = weights + lines.to(tl.int64)[:, None] * K + columns
    tile = tl.load(at, columns < K, 0.0, eviction_policy="evict_first")
    steps, factors, terms = 1.0, 1.0, 0.0
    if blocks is not None:
        # A scale for each thread's run of inputs, so that no sum crosses threads before the last.
        runs = tl.arange(0, columns.shape[1] // _RUN)[None, :] * _RUN
        at = blocks + lines[:, None] * ((K + SHAPE.block - 1) // SHAPE.block) + runs // SHAPE.block
        steps = tl.load(at, runs < K, 0.0)
    if scales is not None:
        factors = tl.load(scales + lines)
    if bias is not None:
        terms = tl.load(bias + lines)
    return tile, steps, factors, terms


@triton.jit
def _load_row(source, pending, gain, token, SHAPE: tl.constexpr):
    """A token's inputs in float32, and their scale."""
    x, x_scales = source
    K: tl.constexpr = SHAPE.inputs
    columns = tl.arange(0, triton.next_power_of_2(K))[None, :]
    at, inside = token * (SHAPE.outputs // SHAPE.group) * K + columns, columns < K
    row, scale = tl.load(x + at, inside, 0.0), 1.0
    if gain is not None:
        stores = tl.program_id(0) == 0
        row = run_pending_norm((row,), (gain,), pending, ((at, inside),), stores, K)[0]
    if x_scales is not None:
        scale = tl.load(x_scales + token)
    return row.to(tl.float32), scale


@triton.jit
def _multiply_tile(held, rows, out, first, SHAPE: tl.constexpr, ACTIVATION: tl.constexpr):
    tile, steps, factors, terms = held
    for token in tl.static_range(len(rows)):
        row, scale = rows[token]
        products = tile.to(tl.float32) * row
        if SHAPE.block:
            products = tl.sum(products.reshape(SHAPE.lines, steps.shape[1], _RUN), 2) * steps
        total = tl.sum(products, 1) * scale * factors + terms
        if SHAPE.gated:
            gate, up = total.reshape(SHAPE.lines // 2, 2).split()
            total = activated(gate, up, ACTIVATION)
        elif ACTIVATION is not None:
            total = activated(total, total, ACTIVATION)
        outputs = first + tl.arange(0, total.shape[0])
        tl.store(out + token * SHAPE.outputs + outputs, total, outputs < SHAPE.outputs)


@triton.jit
def _gemv(
    source, pending, matrix, out, tiles,
    SHAPE: tl.constexpr, ACTIVATION: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    K: tl.constexpr = SHAPE.inputs
    TOKENS: tl.constexpr = SHAPE.tokens
    STRIDE: tl.constexpr = SHAPE.lines // (1 + SHAPE.gated)
    first = tl.program_id(0) * tiles * STRIDE
    held, gain = _load_tile(matrix, first, SHAPE), None
    if pending[1] is not None:
        columns = tl.arange(0, triton.next_power_of_2(K))[None, :]
        gain = tl.load(pending[1] + columns, columns < K, 0.0)
    if SHAPE.group < SHAPE.outputs:
        source = source[0] + first // SHAPE.group * K, None
    await_previous(PDL)
    rows = ()
    for token in tl.static_range(TOKENS):
        rows += (_load_row(source, pending, gain, token, SHAPE),)
    _multiply_tile(held, rows, out, first, SHAPE, ACTIVATION)
    for tile in range(1, tiles):
        later = first + tile * STRIDE
        _multiply_tile(_load_tile(matrix, later, SHAPE), rows, out, later, SHAPE, ACTIVATION)


def fits_gemv(x: Tensor, matrix: Matrix) -> bool:
    """Without tensor cores, reading a byte of weights hides the arithmetic of only one token."""
    most = {"plain": 2, "fp8": 1, "block fp8": 1}.get(matrix.format, 0)
    return (len(x) <= most and x.shape[-1] <= _LONGEST_LINE) or fits_skinny(x, matrix)


def choose_tiling(weights: Tensor, gated: bool, normed: bool) -> GemvTiling:
    """A program that repeats a norm takes more lines."""
    width = triton.next_power_of_2(weights.shape[1])
    lines = min(max(8192 // width, 1 + gated), 8)
    if normed and not gated and width <= 2048:
        lines *= 2
    warps = 4 if lines * width <= 8192 or width <= 2048 else 16
    return GemvTiling(lines, warps, max(width // 2048, 1) if normed else 1)


def gemv(
    x: GemmInput, matrix: Matrix, bias: Tensor | None, activation: Activation | None = None
) -> Tensor:
    """`x` may be [tokens, groups, inputs]. Each group of the outputs then has its own inputs."""
    if fits_skinny(x.rows, matrix):
        return skinny(x, matrix, bias, activation)
    rows, scales, pending = x.for_gemv(matrix)
    gated = activation is not None and activation.gated
    outputs, inputs = len(matrix.values) // (1 + gated), matrix.values.shape[1]
    lines, warps, tiles = choose_tiling(matrix.values, gated, x.pending is not None)
    group = outputs // rows.shape[1] if rows.ndim == 3 else outputs
    if group < outputs:
        lines = math.gcd(lines, group)
    block = 0 if matrix.blocks is None else matrix.block
    out = rows.new_empty(len(rows), outputs, dtype=matrix.dtype)
    _gemv[(triton.cdiv(len(matrix.values), lines * tiles),)](
        (rows, scales), pending, (matrix.values, matrix.scales, matrix.blocks, bias), out, tiles,
        _Shape(outputs, inputs, len(rows), group, block, gated, lines), activation,
        num_warps=warps, **dependent_launch(rows),
    )  # fmt: skip
    return out
