"""A GEMM for two to eight tokens and a small model's 16-bit weights, whose time goes to latency.

Like the GEMV, a program loads its weights into registers before it waits for the previous kernel.
Its warps divide the inputs, and load both operands in the layouts that the tensor cores take.
That needs Gluon: Triton would pass them through shared memory.
"""

# Kernels grow tuples, which Triton cannot annotate.
# mypy: disable-error-code="assignment"

import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from aserve.kernels.activation.reference import Activation
from aserve.kernels.activation.triton import activated
from aserve.kernels.dependent_launch import await_previous, dependent_launch
from aserve.kernels.gemm.reference import GemmInput, Matrix
from aserve.kernels.hardware import runs_gluon
from aserve.kernels.norm.reference import Normed
from aserve.kernels.norm.triton import add_norm, run_pending_norm

_LINES = gl.constexpr(16)  # of the weights, in a program
_ROWS = gl.constexpr(8)  # tokens
_DEPTH = gl.constexpr(32)  # inputs that a warp takes in a step, with one load a thread
_SMALL = 12 << 20  # bytes of weights
_STEPS_WITH_NORM = 4  # more would not fit in the registers
_REGISTERS = 128  # left to save registers, ptxas waits for one load before it issues the next


@gluon.jit
def _indices(layout: gl.constexpr, shape: gl.constexpr):
    """For each axis of a tensor with three."""
    first = gl.arange(0, shape[0], gl.SliceLayout(1, gl.SliceLayout(2, layout)))
    second = gl.arange(0, shape[1], gl.SliceLayout(0, gl.SliceLayout(2, layout)))
    third = gl.arange(0, shape[2], gl.SliceLayout(0, gl.SliceLayout(1, layout)))
    return first[:, None, None], second[None, :, None], third[None, None, :]


@gluon.jit
def _load_steps(lines, columns, real, K: gl.constexpr, EVICTION: gl.constexpr):
    parts = ()
    for start in gl.static_range(0, K, gl.num_warps() * _DEPTH):
        at, inside = lines + columns + start, real & (columns + start < K)
        parts += (gl.load(at, inside, 0.0, eviction_policy=EVICTION),)
    return parts


@gluon.jit(do_not_specialize=["tokens"])
def _skinny(
    x, pending, weights, bias, out, tokens, N: gl.constexpr, K: gl.constexpr, GATED: gl.constexpr,
    ACTIVATION: gl.constexpr, PDL: gl.constexpr,
):  # fmt: skip
    """With a gate, half of a program's lines are gates, and the others their ups."""
    WARPS: gl.constexpr = gl.num_warps()
    OUTPUTS: gl.constexpr = _LINES // (1 + GATED)
    MMA: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1, 1], [1, 16, 8])
    # The right operand's layout, without the registers that it would repeat.
    BY_TOKEN: gl.constexpr = gl.BlockedLayout([1, 8, 1], [1, 4, 8], [WARPS, 1, 1], [1, 2, 0])
    first = gl.program_id(0) * OUTPUTS
    warps, lines, depths = _indices(gl.DotOperandLayout(0, MMA, 8), (WARPS, _LINES, _DEPTH))
    lines = gl.minimum(first + lines % OUTPUTS, N - 1) + lines // OUTPUTS * N
    weights, along = weights + lines.to(gl.int64) * K, warps * _DEPTH + depths
    tiles = _load_steps(weights, along, True, K, "evict_first")
    warps, depths, rows = _indices(BY_TOKEN, (WARPS, _DEPTH, _ROWS))
    columns, real = warps * _DEPTH + depths, rows < tokens
    if pending[1] is not None:
        gains = _load_steps(pending[1] + 0 * rows, columns, True, K, None)
    total = gl.zeros((WARPS, _LINES, _ROWS), gl.float32, MMA)
    if bias is not None:
        warps, lines, _ = _indices(MMA, total.shape)
        lines = gl.minimum(first + lines % OUTPUTS, N - 1) + lines // OUTPUTS * N
        total += gl.load(bias + lines + 0 * warps, warps == 0, 0.0).to(gl.float32)
    await_previous(PDL)
    xs = _load_steps(x + rows * K, columns, real, K, None)
    if pending[1] is not None:
        places = ()
        for start in gl.static_range(0, K, WARPS * _DEPTH):
            places += ((rows * K + columns + start, real & (columns + start < K)),)
        xs = run_pending_norm(xs, gains, pending, places, gl.program_id(0) == 0, K)
    for step in gl.static_range(len(tiles)):
        part = gl.convert_layout(xs[step], gl.DotOperandLayout(1, MMA, 8), assert_trivial=True)
        total = mma_v2(tiles[step], part, total)
    # One thread gets all the warps' parts of an output, and of its gate.
    GATHERED: gl.constexpr = gl.BlockedLayout(
        [WARPS, 1 + GATED, 1, 1], [1, 1, OUTPUTS, 32 // OUTPUTS], [1, 1, 1, WARPS], [2, 3, 1, 0]
    )
    total = gl.sum(gl.convert_layout(total.reshape(WARPS, 1 + GATED, OUTPUTS, _ROWS), GATHERED), 0)
    if GATED:
        total, up = total.permute(1, 2, 0).split()
    else:
        total = gl.sum(total, 0)
    if ACTIVATION is not None:
        total = activated(total, up if GATED else total, ACTIVATION)
    outputs = first + gl.arange(0, OUTPUTS, gl.SliceLayout(1, total.type.layout))[:, None]
    own = gl.arange(0, _ROWS, gl.SliceLayout(0, total.type.layout))[None, :]
    gl.store(out + own * N + outputs, total, (own < tokens) & (outputs < N))


def fits_skinny(x: Tensor, matrix: Matrix) -> bool:
    """Only on Hopper, where it was measured. Large matrices of long lines were slower with it."""
    weights, inputs = matrix.values, x.shape[-1]
    halves = matrix.format == "plain" and x.dtype == weights.dtype and x.element_size() == 2
    short = inputs % 8 == 0 and inputs <= (3072 if weights.nbytes <= _SMALL else 1024)
    few = x.ndim == 2 and 2 <= len(x) <= _ROWS.value
    return halves and short and few and runs_gluon(x.device)


def skinny(
    x: GemmInput, matrix: Matrix, bias: Tensor | None, activation: Activation | None
) -> Tensor:
    weights, gated = matrix.values, activation is not None and activation.gated
    outputs, inputs = len(weights) // (1 + gated), weights.shape[1]
    # A small matrix has few programs, so each takes more warps.
    most = 16 if weights.nbytes <= _SMALL else 4
    warps = min(triton.next_power_of_2(triton.cdiv(inputs, 4 * _DEPTH.value)), most)
    if x.pending is not None and inputs > _STEPS_WITH_NORM * warps * _DEPTH.value:
        addend, residual, norm, total = x.pending
        add_norm(addend, residual, norm, Normed(total, x.plain))
        x = GemmInput(x.plain)
    rows, _, pending = x.for_gemv(matrix)
    out = rows.new_empty(len(rows), outputs, dtype=matrix.dtype)
    _skinny[(triton.cdiv(len(weights), _LINES.value),)](
        rows, pending, weights, bias, out, len(rows), outputs, inputs, gated, activation,
        num_warps=warps, maxnreg=_REGISTERS, **dependent_launch(rows),
    )  # fmt: skip
    return out
