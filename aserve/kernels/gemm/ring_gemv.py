"""A lone token's GEMV on Hopper, where the weights stream through a ring in shared memory.

A program fills its ring before it waits for the previous kernel. Two rings fit in a multiprocessor,
so the next kernel fetches its weights while this one ends, and memory hardly rests.

Tensor cores need 8 columns of inputs. So the token is folded into 8 parts, and each line of the
weights into 8 rows. The products of equal parts lie on a diagonal, whose sum is the line's output.

It is in Gluon because Triton would start a loop's copies only after the wait.
"""

from typing import NamedTuple

import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from aserve.kernels.activation.reference import Activation
from aserve.kernels.activation.triton import activated
from aserve.kernels.dependent_launch import dependent_launch, prefetch_span
from aserve.kernels.experts.reference import Choices
from aserve.kernels.gemm.reference import GemmInput, Matrix
from aserve.kernels.hardware import multiprocessors
from aserve.kernels.norm import reference as norm

_FOLD = gl.constexpr(8)


class RingTiling(NamedTuple):
    depth: int  # bytes of each row of a slot
    warps: int  # each takes two lines
    room: int  # kilobytes of shared memory
    programs: int = 1  # for each multiprocessor


class _Plan(NamedTuple):
    outputs: int
    inputs: int
    halves: int  # two if gated
    strips: int  # of one matrix: the outputs that a program computes at once
    chunks: int  # slots for one strip of one matrix
    slots: int
    early: int  # slots that can be filled before the wait
    refills: bool
    programs: int
    spread: int  # chosen experts that each have outputs of their own
    summed: int  # chosen experts that each have inputs of their own
    experts: int
    shared: int


@gluon.jit
def _fill(ring, experts, number, PLAN: gl.constexpr):
    """Start the copy for a program's slot with this number, if it has that many."""
    weights, slots, arrivals = ring
    ROWS: gl.constexpr = weights.block_shape[0]
    PARTS: gl.constexpr = PLAN.halves * PLAN.summed
    strip = gl.program_id(0) + number // (PARTS * PLAN.chunks) * PLAN.programs
    part, wanted = number // PLAN.chunks % PARTS, strip < PLAN.spread * PLAN.strips
    matrix = part % PLAN.halves
    if experts is not None:
        later = strip // PLAN.strips + part // PLAN.halves  # shared experts come last, and go first
        at = experts + PLAN.spread * PLAN.summed - 1 - later
        routed = wanted & (later >= PLAN.shared)
        matrix += gl.load(at, routed, PLAN.experts - 1 - later) * PLAN.halves
    row = matrix * (PLAN.outputs * _FOLD) + strip % PLAN.strips * ROWS  # below 0, it reads zeros
    arrival, column = arrivals.index(number % PLAN.slots), number % PLAN.chunks
    mbarrier.expect(arrival, weights.block_type.nbytes, wanted)
    tma.async_copy_global_to_shared(
        weights, [row, column * weights.block_shape[1]], arrival, slots.index(number % PLAN.slots),
        wanted,
    )  # fmt: skip


@gluon.jit
def _places(chunk: gl.constexpr, DEPTH: gl.constexpr, PLAN: gl.constexpr):
    """Where the folded inputs for a chunk lie, and which of them exist."""
    WARPS: gl.constexpr = gl.num_warps()
    LAYOUT: gl.constexpr = gl.BlockedLayout(
        [1, min(DEPTH // (4 * WARPS), 8)], [_FOLD // WARPS, 4 * WARPS], [WARPS, 1], [1, 0]
    )
    parts = gl.arange(0, _FOLD, gl.SliceLayout(1, LAYOUT))[:, None]
    columns = chunk % PLAN.chunks * DEPTH + gl.arange(0, DEPTH, gl.SliceLayout(0, LAYOUT))[None, :]
    first = (PLAN.summed - 1 - chunk // PLAN.chunks) * PLAN.inputs
    return first + parts * (PLAN.inputs // _FOLD) + columns, columns < PLAN.inputs // _FOLD


@gluon.jit
def _load_chunks(x, DEPTH: gl.constexpr, PLAN: gl.constexpr):
    COUNT: gl.constexpr = PLAN.summed * PLAN.chunks
    chunks = ()
    for chunk in gl.static_range(COUNT):
        at, inside = _places(chunk, DEPTH, PLAN)
        chunks += (gl.load(x + at, inside, 0.0),)
    return chunks


@gluon.jit
def _add_norm(chunks, gains, pending, PLAN: gl.constexpr):
    residual, _, eps, total, plain = pending
    DEPTH: gl.constexpr = chunks[0].shape[1]
    if residual is not None:
        earlier, sums = _load_chunks(residual, DEPTH, PLAN), ()
        for chunk in gl.static_range(len(chunks)):
            sums += (chunks[chunk] + earlier[chunk],)
        chunks = sums
    squares, normed = 0.0, ()
    for chunk in gl.static_range(len(chunks)):
        squares += chunks[chunk].to(gl.float32) * chunks[chunk].to(gl.float32)
    scale = gl.rsqrt(gl.sum(gl.sum(squares, 1), 0) / PLAN.inputs + eps)
    for chunk in gl.static_range(len(chunks)):
        wide = chunks[chunk].to(gl.float32) * scale * gains[chunk].to(gl.float32)
        normed += (wide.to(chunks[0].dtype),)
        at, inside = _places(chunk, DEPTH, PLAN)
        inside &= gl.program_id(0) == chunk % PLAN.programs
        gl.store(plain + at, normed[chunk], inside)
        if residual is not None:
            gl.store(total + at, chunks[chunk], inside)
    return normed


@gluon.jit
def _store_inputs(inputs, chunks):
    """Returns their scale."""
    scale = 1.0
    if inputs.dtype.is_fp8():
        peaks = gl.abs(chunks[0].to(gl.float32))
        for chunk in gl.static_range(1, len(chunks)):
            peaks = gl.maximum(peaks, gl.abs(chunks[chunk].to(gl.float32)))
        scale = gl.maximum(gl.max(gl.max(peaks, 1), 0), norm.SMALLEST_PEAK) * (1 / norm.FP8_MAX)
    for chunk in gl.static_range(len(chunks)):
        value = chunks[chunk]
        if inputs.dtype.is_fp8():
            value = (value.to(gl.float32) * (1 / scale)).to(inputs.dtype)
        inputs.index(chunk).store(value)
    hopper.fence_async_shared()
    gl.thread_barrier()
    return scale


@gluon.jit
def _by_line(values, strip, rows, PLAN: gl.constexpr):
    """For each half, the scale or the bias of each row's line."""
    HALVES: gl.constexpr = PLAN.halves
    lines, loaded = gl.minimum((strip * rows.shape[0] + rows) // _FOLD, PLAN.outputs - 1), ()
    if values is not None:
        for half in gl.static_range(HALVES):
            loaded += (gl.load(values + half * PLAN.outputs + lines).to(gl.float32),)
    return loaded


@gluon.jit(do_not_specialize=["ahead_count"])
def _ring_gemv(
    x, pending, weights, scales, bias, experts, shares, out, ahead, ahead_count, PLAN: gl.constexpr,
    ACTIVATION: gl.constexpr, PDL: gl.constexpr,
):  # fmt: skip
    ROWS: gl.constexpr = weights.block_shape[0]
    DEPTH: gl.constexpr = weights.block_shape[1]
    SLOTS: gl.constexpr = PLAN.slots
    EARLY: gl.constexpr = PLAN.early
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
    ring, rows = (weights, slots, arrivals), gl.arange(0, ROWS, gl.SliceLayout(1, MMA))
    if pending[1] is not None:
        gains = _load_chunks(pending[1], DEPTH, PLAN)
    factors = _by_line(scales, gl.program_id(0), rows, PLAN)
    terms = _by_line(bias, gl.program_id(0), rows, PLAN)
    for slot in range(EARLY):
        _fill(ring, experts, slot, PLAN)
    if ahead_count > 0:
        prefetch_span(ahead + gl.program_id(0) * ahead_count, ahead_count)
    if PDL:
        gdc_wait()
        if shares is not None:  # only now, so that the experts' second GEMV can read the choices
            gdc_launch_dependents()
    chunks = _load_chunks(x, DEPTH, PLAN)
    for slot in range(EARLY, SLOTS):
        _fill(ring, experts, slot, PLAN)
    if ahead_count < 0:
        prefetch_span(ahead - gl.program_id(0) * ahead_count, -ahead_count)
    if pending[1] is not None:
        chunks = _add_norm(chunks, gains, pending, PLAN)
    scale, number = _store_inputs(inputs, chunks), 0
    diagonal = rows[:, None] % _FOLD == gl.arange(0, _FOLD, gl.SliceLayout(0, MMA))[None, :]
    for strip in range(gl.program_id(0), PLAN.spread * PLAN.strips, PLAN.programs):
        place = PLAN.spread - 1 - strip // PLAN.strips
        next_factors = _by_line(scales, strip + PLAN.programs, rows, PLAN)
        next_terms = _by_line(bias, strip + PLAN.programs, rows, PLAN)
        if shares is not None:
            share = gl.load(shares + place)
        products, totals = (), ()
        for half in gl.static_range(HALVES):
            product = gl.zeros([ROWS, _FOLD], gl.float32, MMA)
            for chunk in gl.static_range(CHUNKS):
                mbarrier.wait(arrivals.index(number % SLOTS), number // SLOTS & 1)
                product = hopper.warpgroup_mma(
                    slots.index(number % SLOTS), inputs.index(chunk).permute((1, 0)), product,
                    is_async=True,
                )  # fmt: skip
                if PLAN.refills:
                    product = hopper.warpgroup_mma_wait(0, [product])
                    gl.thread_barrier()
                    _fill(ring, experts, number + SLOTS, PLAN)
                number += 1
            products += (product,)
        for half in gl.static_range(HALVES):
            product = products[half]
            if not PLAN.refills:
                product = hopper.warpgroup_mma_wait(0, [product])
            parts = gl.sum(gl.where(diagonal, product, 0.0), 1)
            if scales is not None:
                parts *= scale * factors[half]
            if bias is not None:
                parts += terms[half] / _FOLD
            totals += (gl.sum(parts.reshape([ROWS // _FOLD, _FOLD]), 1),)
        total = totals[0]
        if ACTIVATION is not None:
            total = activated(total, totals[HALVES - 1], ACTIVATION)
        if shares is not None:
            total *= share
        lines = strip % PLAN.strips * total.shape[0] + gl.arange(0, total.shape[0], total.type.layout)
        gl.store(out + place * PLAN.outputs + lines, total, lines < PLAN.outputs)
        factors, terms = next_factors, next_terms


def choose_tiling(weights: Tensor) -> RingTiling:
    return RingTiling(256, 4, 112)


def choose_ahead(weights: Tensor) -> tuple[Tensor, int]:
    return weights, 0


def ring_gemv(
    x: GemmInput,
    matrix: Matrix,
    bias: Tensor | None,
    activation: Activation | None = None,
    choices: Choices | None = None,
    shared: int = 0,
) -> Tensor:
    rows, weights = x.rows, matrix.values
    pending: tuple[Tensor | float | None, ...] = (None,) * 5
    if x.pending is not None:
        rows, residual, (gain, eps, _), total = x.pending
        pending = residual, gain, eps, total, x.plain
    halves, fold = 1 + bool(activation and activation.gated), _FOLD.value
    outputs, inputs = weights.shape[-2] // halves, weights.shape[-1]
    width, warps, room, programs = choose_tiling(weights)
    depth = width // weights.element_size()
    experts, shares, spread, summed = None, None, 1, 1
    if choices is not None and activation is not None:
        experts, shares, spread = *choices, choices.experts.numel()
    elif choices is not None:
        experts, summed = choices.experts, choices.experts.numel()
    strips, chunks = triton.cdiv(outputs, 2 * warps), triton.cdiv(inputs // fold, depth)
    turns = triton.cdiv(spread * strips, programs * multiprocessors(rows.device))
    programs = triton.cdiv(spread * strips, turns)
    needed = turns * halves * summed * chunks
    slots = max((room * 1024 // width - summed * chunks * fold) // (16 * warps), 2)
    slots = early = min(slots, needed)
    if shares is not None:
        early = min(slots, shared * strips // programs * halves * chunks)
    plan = _Plan(
        outputs, inputs, halves, strips, chunks, slots, early, slots < needed, programs, spread,
        summed, 1 if experts is None else len(weights), shared,
    )  # fmt: skip
    layout = gl.NVMMASharedLayout(128, 8 * weights.element_size())
    folded = TensorDescriptor.from_tensor(weights.view(-1, inputs // fold), [16 * warps, depth], layout)
    out = rows.new_empty(spread, outputs, dtype=matrix.dtype)
    ahead, count = choose_ahead(weights)
    _ring_gemv[(programs,)](
        rows.contiguous(), pending, folded, matrix.scales, bias, experts, shares, out, ahead, int(count / programs / 16) * 16, plan,
        activation, num_warps=warps, **dependent_launch(rows),
    )  # fmt: skip
    return out


def ring_experts(
    x: Tensor, choices: Choices, gate_up: Matrix, down: Matrix, activation: Activation, shared: int
) -> Tensor:
    inner = ring_gemv(GemmInput(x), gate_up, None, activation, choices, shared)
    return ring_gemv(GemmInput(inner), down, None, None, choices, shared)
