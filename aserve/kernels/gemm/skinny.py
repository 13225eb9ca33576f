"""A GEMM for a few tokens and short lines of 16-bit weights, where latency is most of the time.

Like the GEMV, a program loads its weights into registers before it waits for the previous kernel.
Its warps divide the inputs, and load both operands in the layouts that the tensor cores take. That
needs Gluon: Triton would pass them through shared memory.
"""

from typing import cast

import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from aserve.kernels.activation.reference import Activation
from aserve.kernels.activation.triton import activated
from aserve.kernels.dependent_launch import await_previous, dependent_launch
from aserve.kernels.gemm.reference import GemmInput, Matrix
from aserve.kernels.hardware import capability

_LINES = gl.constexpr(16)  # of the weights, in a program
_ROWS = gl.constexpr(8)  # tokens
_FEWEST, _LONGEST_LINE = 2, 3072
_DEPTH = gl.constexpr(32)  # inputs that a warp takes with one load a thread
_INPUTS_PER_WARP = 128
_REGISTERS = 128  # Left to save registers, ptxas would wait for each load before it issues the next


@gluon.jit
def _indices(layout: gl.constexpr, shape: gl.constexpr):
    """For each axis of a tensor with three."""
    first = gl.arange(0, shape[0], gl.SliceLayout(1, gl.SliceLayout(2, layout)))
    second = gl.arange(0, shape[1], gl.SliceLayout(0, gl.SliceLayout(2, layout)))
    third = gl.arange(0, shape[2], gl.SliceLayout(0, gl.SliceLayout(1, layout)))
    return first[:, None, None], second[None, :, None], third[None, None, :]


@gluon.jit
def _load_steps(lines, columns, real, K: gl.constexpr):
    """The first K numbers of these lines, in steps of a load a thread."""
    stride: gl.constexpr = gl.num_warps() * _DEPTH
    parts = ()
    for start in gl.static_range(0, K, stride):
        parts += (gl.load(lines + start + columns, real & (start + columns < K), 0.0),)
    return parts


@gluon.jit
def _add_norm(xs, gains, pending, lines, columns, real, K: gl.constexpr):
    residual, _, eps, total, plain = pending
    stride: gl.constexpr = gl.num_warps() * _DEPTH
    if residual is not None:
        earlier = _load_steps(residual + lines, columns, real, K)
    sums, squares = (), 0.0
    for step in gl.static_range(len(xs)):
        x = xs[step]
        if residual is not None:
            x += earlier[step]
        sums += (x,)
        squares += gl.sum(x.to(gl.float32) * x.to(gl.float32), 1)
    scale = gl.rsqrt(gl.sum(squares, 0) / K + eps)[None, None, :]
    normed = ()
    for step in gl.static_range(len(xs)):
        wide = sums[step].to(gl.float32) * scale * gains[step].to(gl.float32)
        normed += (wide.to(xs[0].dtype),)
        at = step * stride + columns
        stores = real & (at < K) & (gl.program_id(0) == 0)
        gl.store(plain + lines + at, normed[step], stores)
        if residual is not None:
            gl.store(total + lines + at, sums[step], stores)
    return normed


@gluon.jit(do_not_specialize=["tokens"])
def _skinny(
    x, pending, weights, bias, out, tokens, N: gl.constexpr, K: gl.constexpr,
    GATED: gl.constexpr, ACTIVATION: gl.constexpr, PDL: gl.constexpr,
):  # fmt: skip
    """With a gate, half of a program's lines are gates, and the others their ups."""
    WARPS: gl.constexpr = gl.num_warps()
    OUTPUTS: gl.constexpr = _LINES // (1 + GATED)
    mma: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1, 1], [1, 16, 8])
    first = gl.program_id(0) * OUTPUTS
    warps, lines, depths = _indices(gl.DotOperandLayout(0, mma, 8), (WARPS, _LINES, _DEPTH))
    lines = gl.minimum(first + lines % OUTPUTS, N - 1) + lines // OUTPUTS * N
    tiles = _load_steps(weights + lines.to(gl.int64) * K, warps * _DEPTH + depths, True, K)
    # The right operand's layout, but for its repeated registers.
    by_token: gl.constexpr = gl.BlockedLayout([1, 8, 1], [1, 4, 8], [WARPS, 1, 1], [1, 2, 0])
    warps, depths, rows = _indices(by_token, (WARPS, _DEPTH, _ROWS))
    columns, real = warps * _DEPTH + depths, rows < tokens
    if pending[1] is not None:
        gains = _load_steps(pending[1] + 0 * rows, columns, True, K)
    total = gl.zeros((WARPS, _LINES, _ROWS), gl.float32, mma)
    if bias is not None:
        warps, lines, _ = _indices(mma, total.shape)
        lines = gl.minimum(first + lines % OUTPUTS, N - 1) + lines // OUTPUTS * N
        total += gl.load(bias + lines + 0 * warps, warps == 0, 0.0).to(gl.float32)
    await_previous(PDL)
    xs = _load_steps(x + rows * K, columns, real, K)
    if pending[1] is not None:
        xs = _add_norm(xs, gains, pending, rows * K, columns, real, K)
    for step in gl.static_range(len(tiles)):
        part = gl.convert_layout(xs[step], gl.DotOperandLayout(1, mma, 8), assert_trivial=True)
        total = mma_v2(tiles[step], part, total)
    # One thread gets all the warps' parts of an output, and of its gate.
    gathered: gl.constexpr = gl.BlockedLayout(
        [WARPS, 1 + GATED, 1, 1], [1, 1, OUTPUTS, 32 // OUTPUTS], [1, 1, 1, WARPS], [2, 3, 1, 0]
    )
    total = gl.sum(gl.convert_layout(total.reshape(WARPS, 1 + GATED, OUTPUTS, _ROWS), gathered), 0)
    if GATED:
        gate, up = total.permute(1, 2, 0).split()
    else:
        gate = gl.sum(total, 0)
        up = gate
    if ACTIVATION is not None:
        gate = activated(gate, up, ACTIVATION)
    outputs = first + gl.arange(0, OUTPUTS, gl.SliceLayout(1, gate.type.layout))[:, None]
    own = gl.arange(0, _ROWS, gl.SliceLayout(0, gate.type.layout))[None, :]
    gl.store(out + own * N + outputs, gate, (own < tokens) & (outputs < N))


def fits_skinny(x: Tensor, matrix: Matrix) -> bool:
    """The interpreter has no Gluon, and so takes the other kernels."""
    weights, inputs = matrix.values, x.shape[-1]
    halves = matrix.format == "plain" and x.dtype == weights.dtype and x.element_size() == 2
    short = x.ndim == 2 and inputs % 8 == 0 and inputs <= _LONGEST_LINE
    return halves and short and _FEWEST <= len(x) <= _ROWS.value and capability(x.device) >= (8, 0)


def skinny(
    x: GemmInput, matrix: Matrix, bias: Tensor | None, activation: Activation | None
) -> Tensor:
    rows, pending = x.rows, cast(tuple[object, ...], (None,) * 5)
    if x.pending is not None:
        rows, residual, (gain, eps, _), total = x.pending
        pending = residual, gain, eps, total, x.plain
    weights, gated = matrix.values, activation is not None and activation.gated
    outputs, inputs = len(weights) // (1 + gated), weights.shape[1]
    warps = min(triton.next_power_of_2(triton.cdiv(inputs, _INPUTS_PER_WARP)), 16)
    out = rows.new_empty(len(rows), outputs, dtype=matrix.dtype)
    _skinny[(triton.cdiv(len(weights), _LINES.value),)](
        rows.contiguous(), pending, weights, bias, out, len(rows), outputs, inputs, gated,
        activation, num_warps=warps, maxnreg=_REGISTERS, **dependent_launch(rows),
    )  # fmt: skip
    return out
