"""GEMV: a GEMM for one or two tokens, which takes as long as reading the weights.

A program holds a few whole rows of the weights in registers. No kernel writes weights, so it loads
them before it waits for the previous kernel, and memory stays busy while small kernels run.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.dependent_launch import await_previous, dependent_launch
from aserve.kernels.gemm.reference import Matrix

_LONGEST_LINE = 32768
_RUN = tl.constexpr(16)  # FP8 weights in one load of a thread


@triton.jit
def _gemv(
    x, x_scales, weights, scales, blocks, bias, out, N: tl.constexpr, K: tl.constexpr,
    TOKENS: tl.constexpr, LINES: tl.constexpr, BLOCK: tl.constexpr, GROUP: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    lines = tl.program_id(0) * LINES + tl.arange(0, LINES)
    held = tl.minimum(lines, N - 1)
    columns = tl.arange(0, triton.next_power_of_2(K))[None, :]
    at = weights + held.to(tl.int64)[:, None] * K + columns
    tile = tl.load(at, columns < K, 0.0, eviction_policy="evict_first")
    if blocks is not None:
        # A scale for each thread's run of inputs, so that no sum crosses threads before the last.
        runs = tl.arange(0, columns.shape[1] // _RUN)[None, :] * _RUN
        at = blocks + held[:, None] * ((K + BLOCK - 1) // BLOCK) + runs // BLOCK
        steps = tl.load(at, runs < K, 0.0)
    if GROUP < N:
        x += tl.program_id(0) * LINES // GROUP * K
    await_previous(PDL)
    for token in tl.static_range(TOKENS):
        row = tl.load(x + token * (N // GROUP) * K + columns, columns < K, 0.0).to(tl.float32)
        products = tile.to(tl.float32) * row
        if blocks is not None:
            products = tl.sum(products.reshape(LINES, runs.shape[1], _RUN), 2) * steps
        total = tl.sum(products, 1)
        if x_scales is not None:
            total *= tl.load(x_scales + token)
        if scales is not None:
            total *= tl.load(scales + held)
        if bias is not None:
            total += tl.load(bias + held).to(tl.float32)
        tl.store(out + token * N + lines, total, lines < N)


def fits_gemv(x: Tensor, matrix: Matrix) -> bool:
    """Without tensor cores, reading a byte of weights hides the arithmetic of only one token."""
    most = {"plain": 2, "fp8": 1, "block fp8": 1}.get(matrix.format, 0)
    return len(x) <= most and x.shape[-1] <= _LONGEST_LINE


def gemv(x: Tensor, x_scales: Tensor | None, matrix: Matrix, bias: Tensor | None) -> Tensor:
    """`x` may be [tokens, groups, inputs]. Each group of the outputs then has its own inputs."""
    outputs, inputs = matrix.values.shape
    group = outputs // x.shape[1] if x.ndim == 3 else outputs
    width = triton.next_power_of_2(inputs)
    lines = min(max(8192 // width, 1), 8)
    if group < outputs:
        lines = math.gcd(lines, group)
    out = x.new_empty(len(x), outputs, dtype=matrix.dtype)
    _gemv[(triton.cdiv(outputs, lines),)](
        x, x_scales, matrix.values, matrix.scales, matrix.blocks, bias, out, outputs, inputs,
        len(x), lines, matrix.block, group, num_warps=4 if width <= 8192 else 16,
        **dependent_launch(x),
    )  # fmt: skip
    return out
