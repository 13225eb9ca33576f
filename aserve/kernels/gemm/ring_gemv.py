"""A lone token's GEMV on Hopper, where the weights stream through a ring in shared memory.

A program fills its ring before it waits for the previous kernel. Two rings fit in a multiprocessor,
so the next kernel fetches its weights while this one ends. It is in Gluon because Triton would
start a loop's copies only after the wait.

Tensor cores take 8 columns of inputs. So the token is folded into 8 parts, and each line of the
weights into 8 rows. The products of equal parts lie on a diagonal, whose sum is the line's output.
"""

# Kernels grow tuples, which Triton cannot annotate.
# mypy: disable-error-code="assignment, misc"

from typing import NamedTuple

import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from aserve.kernels.activation.reference import Activation
from aserve.kernels.activation.triton import activated
from aserve.kernels.dependent_launch import dependent_launch
from aserve.kernels.experts.reference import Choices
from aserve.kernels.gemm.reference import GemmInput, Matrix
from aserve.kernels.hardware import multiprocessors, runs_gluon
from aserve.kernels.norm import reference as norm
from aserve.kernels.norm.triton import run_pending_norm
from aserve.kernels.ring import swizzled

_FOLD = gl.constexpr(8)
_MOST_INPUTS = 32 << 10  # bytes, which stay in shared memory beside the ring
_MOST_PLAIN = 256 << 20  # bytes of a 16-bit matrix. `gemv` reads an LM head at full bandwidth


class RingTiling(NamedTuple):
    depth: int  # bytes of each row of a slot
    warps: int  # a strip of the outputs has two lines for each
    room: int  # kilobytes of shared memory
    pace: int  # slots in flight before the wait. More would delay the running kernel's own loads
    waves: int  # programs for each multiprocessor. With one, a crowded multiprocessor ends late


class _Plan(NamedTuple):
    outputs: int
    inputs: int
    halves: int  # two if gated
    strips: int  # of one matrix
    chunks: int  # slots for one strip of one half
    slots: int
    refills: bool
    spread: int  # chosen experts that each have outputs of their own
    summed: int  # chosen experts that each have inputs of their own
    experts: int
    shared: int  # the last experts, which are always chosen


@gluon.jit
def _fill(ring, experts, number, PLAN: gl.constexpr):
    """Start the copy for a program's slot with this number, if it has that many."""
    weights, slots, arrivals = ring
    ROWS: gl.constexpr = weights.block_shape[0]
    PARTS: gl.constexpr = PLAN.halves * PLAN.summed
    strip = gl.program_id(0) + number // (PARTS * PLAN.chunks) * gl.num_programs(0)
    part, wanted = number // PLAN.chunks % PARTS, strip < PLAN.spread * PLAN.strips
    matrix = part % PLAN.halves
    if experts is not None:  # from the last choice to the first, so that shared experts lead
        later = strip // PLAN.strips + part // PLAN.halves
        at = experts + PLAN.spread * PLAN.summed - 1 - later
        routed = wanted & (later >= PLAN.shared)
        matrix += gl.load(at, routed, PLAN.experts - 1 - later) * PLAN.halves
    row = matrix * (PLAN.outputs * _FOLD) + strip % PLAN.strips * ROWS  # expert -1 reads zeros
    column, slot = number % PLAN.chunks * weights.block_shape[1], number % PLAN.slots
    mbarrier.expect(arrivals.index(slot), weights.block_type.nbytes, wanted)
    tma.async_copy_global_to_shared(
        weights, [row, column], arrivals.index(slot), slots.index(slot), wanted
    )


@gluon.jit
def _places(DEPTH: gl.constexpr, PLAN: gl.constexpr):
    """For each chunk: where its folded inputs lie, and which of them exist."""
    WARPS: gl.constexpr = gl.num_warps()
    COUNT: gl.constexpr = PLAN.summed * PLAN.chunks
    LAYOUT: gl.constexpr = gl.BlockedLayout(
        [1, min(DEPTH // (4 * WARPS), 8)], [_FOLD // WARPS, 4 * WARPS], [WARPS, 1], [1, 0]
    )
    parts = gl.arange(0, _FOLD, gl.SliceLayout(1, LAYOUT))[:, None] * (PLAN.inputs // _FOLD)
    each, places = gl.arange(0, DEPTH, gl.SliceLayout(0, LAYOUT))[None, :], ()
    for chunk in gl.static_range(COUNT):
        columns = chunk % PLAN.chunks * DEPTH + each
        first = (PLAN.summed - 1 - chunk // PLAN.chunks) * PLAN.inputs
        places += ((first + parts + columns, columns < PLAN.inputs // _FOLD),)
    return places


@gluon.jit
def _load_chunks(x, places):
    chunks = ()
    for chunk in gl.static_range(len(places)):
        chunks += (gl.load(x + places[chunk][0], places[chunk][1], 0.0),)
    return chunks


@gluon.jit
def _quantize_chunks(chunks):
    peaks, narrow = gl.abs(chunks[0].to(gl.float32)), ()
    for chunk in gl.static_range(1, len(chunks)):
        peaks = gl.maximum(peaks, gl.abs(chunks[chunk].to(gl.float32)))
    scale = gl.maximum(gl.max(gl.max(peaks, 1), 0), norm.SMALLEST_PEAK) * (1 / norm.FP8_MAX)
    for chunk in gl.static_range(len(chunks)):
        narrow += ((chunks[chunk].to(gl.float32) * (1 / scale)).to(gl.float8e4nv),)
    return narrow, scale


@gluon.jit
def _load_halves(values, lines, PLAN: gl.constexpr):
    HALVES: gl.constexpr = PLAN.halves
    loaded = ()
    if values is not None:
        for half in gl.static_range(HALVES):
            at = values + half * PLAN.outputs + lines
            loaded += (gl.load(at, lines < PLAN.outputs, 0.0).to(gl.float32),)
    return loaded


@gluon.jit
def _line_sums(square, chosen):
    """For each line, the sum of the chosen places among its 8 x 8."""
    rows = gl.sum(gl.where(chosen, square, 0.0), 1)
    return gl.sum(rows.reshape([square.shape[0] // _FOLD, _FOLD]), 1)


@gluon.jit(do_not_specialize=["pace"])
def _ring_gemv(
    source, pending, weights, scales, bias, choices, out, pace,
    PLAN: gl.constexpr, ACTIVATION: gl.constexpr, PDL: gl.constexpr,
):  # fmt: skip
    x, x_scale = source
    experts, shares = choices
    ROWS: gl.constexpr = weights.block_shape[0]
    DEPTH: gl.constexpr = weights.block_shape[1]
    LINES: gl.constexpr = ROWS // _FOLD
    SLOTS: gl.constexpr = PLAN.slots
    HALVES: gl.constexpr = PLAN.halves
    CHUNKS: gl.constexpr = PLAN.summed * PLAN.chunks
    MMA: gl.constexpr = gl.NVMMADistributedLayout(
        [3, 0], [gl.num_warps(), 1], [16, _FOLD, 256 // weights.dtype.primitive_bitwidth]
    )
    if PDL and shares is None:
        gdc_launch_dependents()
    slots = gl.allocate_shared_memory(weights.dtype, [SLOTS, ROWS, DEPTH], weights.layout)
    inputs = gl.allocate_shared_memory(weights.dtype, [CHUNKS, _FOLD, DEPTH], weights.layout)
    arrivals = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(SLOTS):
        mbarrier.init(arrivals.index(slot), 1)
    ring, program, programs = (weights, slots, arrivals), gl.program_id(0), gl.num_programs(0)
    places = _places(DEPTH, PLAN)
    if pending[1] is not None:
        gains = _load_chunks(pending[1], places)
    # A load in the loop would stall it. So a line's 8 x 8 places hold the scales of 64 turns.
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, MMA))[:, None]
    columns = gl.arange(0, _FOLD, gl.SliceLayout(0, MMA))[None, :]
    turns = rows % _FOLD * _FOLD + columns
    owners = ((program + turns * programs) * ROWS + rows) // _FOLD
    factors, terms = _load_halves(scales, owners, PLAN), _load_halves(bias, owners, PLAN)
    KNOWN: gl.constexpr = PLAN.strips * (1 if shares is None else PLAN.shared)
    early = gl.minimum((KNOWN - program + programs - 1) // programs * HALVES * CHUNKS, SLOTS)
    for slot in range(early):
        if slot >= pace:
            mbarrier.wait(arrivals.index(slot - pace), 0)
        _fill(ring, experts, slot, PLAN)
    if PDL:
        gdc_wait()
        if shares is not None:  # only now, so that the experts' second GEMV can read the choices
            gdc_launch_dependents()

    chunks, scale = _load_chunks(x, places), 1.0
    if shares is not None:
        for slot in range(early, SLOTS):
            _fill(ring, experts, slot, PLAN)
    if pending[1] is not None:
        stores = program == programs - 1  # which has the fewest strips
        chunks = run_pending_norm(chunks, gains, pending, places, stores, PLAN.inputs)
    if x_scale is not None:
        scale = gl.load(x_scale)
    elif scales is not None:
        chunks, scale = _quantize_chunks(chunks)
    for chunk in gl.static_range(CHUNKS):
        inputs.index(chunk).store(chunks[chunk])
    hopper.fence_async_shared()
    gl.thread_barrier()

    zeros = gl.zeros([ROWS, _FOLD], gl.float32, MMA)
    for turn in range(gl.cdiv(PLAN.spread * PLAN.strips - program, programs)):
        strip, totals = program + turn * programs, ()
        place = PLAN.spread - 1 - strip // PLAN.strips
        share = 1.0 if shares is None else gl.load(shares + place)
        for half in gl.static_range(HALVES):
            products = zeros
            for chunk in gl.static_range(CHUNKS):
                number = (turn * HALVES + half) * CHUNKS + chunk
                mbarrier.wait(arrivals.index(number % SLOTS), number // SLOTS & 1)
                tile, folded = slots.index(number % SLOTS), inputs.index(chunk).permute((1, 0))
                # Tensor cores lose precision in long sums of FP8, so each slot starts a new one.
                product = hopper.warpgroup_mma(tile, folded, zeros, use_acc=False, is_async=True)
                products += hopper.warpgroup_mma_wait(0, [product])
                if PLAN.refills:
                    gl.thread_barrier()
                    _fill(ring, experts, number + SLOTS, PLAN)
            total = _line_sums(products, rows % _FOLD == columns)
            if scales is not None:
                total *= scale * _line_sums(factors[half], turns == turn)
            if bias is not None:
                total += _line_sums(terms[half], turns == turn)
            totals += (total,)
        result = totals[0]
        if ACTIVATION is not None:
            result = activated(result, totals[HALVES - 1], ACTIVATION)
        lines = strip % PLAN.strips * LINES + gl.arange(0, LINES, result.type.layout)
        gl.store(out + place * PLAN.outputs + lines, result * share, lines < PLAN.outputs)


def fits_ring(x: Tensor, matrix: Matrix, summed: int = 1) -> bool:
    """`summed` counts the experts whose outputs are added up."""
    weights = matrix.values
    if x.ndim != 2 or len(x) != 1 or not runs_gluon(x.device):
        return False
    if matrix.format == "plain":
        small = weights.ndim == 3 or weights.nbytes <= _MOST_PLAIN
        takes = small and x.dtype == weights.dtype and x.element_size() == 2
    else:
        takes = matrix.format == "fp8" and matrix.fp8_inputs and weights.ndim == 2
    line = weights.shape[-1] * weights.element_size()
    copyable = line % (16 * _FOLD.value) == 0 and weights.is_contiguous()
    return bool(takes and copyable and summed * line <= _MOST_INPUTS)


_TILING = RingTiling(256, 4, 96, 1, 2)


def ring_gemv(
    x: GemmInput,
    matrix: Matrix,
    bias: Tensor | None,
    activation: Activation | None,
    choices: Choices | None = None,
    shared: int = 0,
) -> Tensor:
    """With `choices`, the matrix is a stack of experts, of which the last `shared` are chosen last.

    An activation then gives a row for each choice, times its share. With none, those are summed.
    """
    rows, scale, pending = x.for_gemv(matrix)
    weights, fold, halves = matrix.values, _FOLD.value, 1 + bool(activation and activation.gated)
    outputs, inputs = weights.shape[-2] // halves, weights.shape[-1]
    experts, shares, spread, summed = None, None, 1, 1
    if choices is not None and activation is not None:
        experts, shares, spread = *choices, choices.experts.numel()
    elif choices is not None:
        experts, summed = choices.experts, choices.experts.numel()
    width, warps, room, pace, waves = _TILING
    depth, height = width // weights.element_size(), 16 * warps
    strips, chunks = triton.cdiv(outputs * fold, height), triton.cdiv(inputs // fold, depth)
    programs = max(waves * multiprocessors(rows.device), triton.cdiv(spread * strips, fold * fold))
    programs = min(programs, spread * strips)
    needed = triton.cdiv(spread * strips, programs) * halves * summed * chunks
    slots = min(max((room * 1024 // width - summed * chunks * fold) // height, 2), needed)
    plan = _Plan(
        outputs, inputs, halves, strips, chunks, slots, slots < needed, spread, summed,
        0 if experts is None else len(weights), shared,
    )  # fmt: skip
    folded = swizzled(weights.view(-1, inputs // fold), [height, depth])
    out = rows.new_empty(spread, outputs, dtype=matrix.dtype)
    _ring_gemv[(programs,)](
        (rows, scale), pending, folded, matrix.scales, bias, (experts, shares), out,
        pace, plan, activation, num_warps=warps, **dependent_launch(rows),
    )  # fmt: skip
    return out
