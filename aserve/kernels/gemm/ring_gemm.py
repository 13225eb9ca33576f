"""A GEMM for a decode step's tokens on Hopper, whose time is mostly that of reading the weights.

The weights are the tensor cores' left operand. One warp streams them through a ring in shared
memory and does not wait for the previous kernel, so memory stays busy while small kernels run.
Another warp does wait, and streams the inputs through a second ring.

A *block* is one chunk of the inputs of one tile. Programs take equal runs of blocks (stream-K).

The tiles' rows add up to a power of two. TMA is slow to fill in rows past the last token, so the
second half of the rows ends at that token, and overlaps the first half.
"""

from typing import NamedTuple

import torch
import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from aserve.kernels.activation.reference import Activation
from aserve.kernels.dependent_launch import await_previous, dependent_launch, start_next
from aserve.kernels.gemm import stream_k
from aserve.kernels.gemm.reference import Matrix
from aserve.kernels.gemm.ring_tiling import choose_tiling, count_programs
from aserve.kernels.gemm.unpack import finish, paired_lines
from aserve.kernels.hardware import multiprocessors
from aserve.kernels.ring import await_stage, claim_stage, make_ring, release_stage, swizzled

_PACE = gl.constexpr(2)  # blocks in flight on the first lap. More delay the running kernel's loads


class _Run(NamedTuple):
    first: gl.tensor  # this program's first block
    count: gl.tensor
    tiles: gl.tensor  # of rows
    chunks: gl.tensor
    blocks: gl.tensor  # of all programs


@gluon.jit
def _piece(index, run):
    """A tile's strip of lines and tile of rows. Then, as numbers of blocks within the run: the
    tile's first chunk, and where this program starts and stops.
    """
    zero = index * run.chunks - run.first
    start, stop = gl.maximum(zero, 0), gl.minimum(zero + run.chunks, run.count)
    return index // run.tiles, index % run.tiles, zero, start, stop


@gluon.jit
def _load_weights(weights, stages, ring, run):
    for index in range(run.first // run.chunks, gl.cdiv(run.first + run.count, run.chunks)):
        strip, _, zero, start, stop = _piece(index, run)
        for number in range(start, stop):
            if number >= _PACE and number < stages.shape[0]:
                await_stage(ring, number - _PACE)
            stage, full = claim_stage(ring, number, weights.block_type.nbytes)
            at = [strip * stages.shape[1], 0, 0, (number - zero) * stages.shape[4]]
            tma.async_copy_global_to_shared(weights, at, full, stages.index(stage))


@gluon.jit
def _load_inputs(x, stages, ring, run, PDL: gl.constexpr):
    """This ring starts with an extra block past the last tile, which only caches the descriptor."""
    stage, full = claim_stage(ring, gl.to_tensor(0), x.block_type.nbytes)
    tma.async_copy_global_to_shared(x, [x.shape[0], 0, 0, 0], full, stages.index(stage))
    for index in range(run.first // run.chunks, gl.cdiv(run.first + run.count, run.chunks)):
        _, tile, zero, start, stop = _piece(index, run)
        await_previous(PDL)
        for number in range(start, stop):
            stage, full = claim_stage(ring, number + 1, x.block_type.nbytes)
            at = [tile, 0, 0, (number - zero) * stages.shape[4]]
            tma.async_copy_global_to_shared(x, at, full, stages.index(stage))


@gluon.jit
def _release(rings, number):
    release_stage(rings[0], number)
    release_stage(rings[1], number + 1)


@gluon.jit
def _add_blocks(total, stages, rings, start, stop):
    """Each product is left running until the next one has been issued."""
    for number in range(start, stop):
        left = stages[0].index(await_stage(rings[0], number))
        right = stages[1].index(await_stage(rings[1], number + 1))
        left = left.reshape([total.shape[0], left.shape[3]])
        right = right.reshape([total.shape[1], right.shape[3]]).permute((1, 0))
        running = hopper.warpgroup_mma(left, right, total, is_async=True)
        total = hopper.warpgroup_mma_wait(1, [running])
        if number > start:
            _release(rings, number - 1)
    total = hopper.warpgroup_mma_wait(0, [total])
    _release(rings, stop - 1)
    return total


@gluon.jit
def _tokens_of(tile, tokens, run, ROWS: gl.constexpr, LAYOUT: gl.constexpr):
    """The token in each of a tile's rows, and whether no earlier row has it.

    `choose_tiling` makes one or two tiles. Only in the smallest can a row be left with no token.
    """
    rows = gl.arange(0, ROWS, gl.SliceLayout(0, LAYOUT))[None, :]
    half, last = run.tiles * ROWS // 2, tile == run.tiles - 1
    lower, upper = tile * (tokens - ROWS), gl.where(last, tokens - ROWS, 0)
    own = rows + gl.where(rows < ROWS // 2, lower, upper)
    return own, gl.where(tile * ROWS + rows < half, own < tokens, own >= half)


@gluon.jit
def _multiply_run(stages, rings, run, factors, target, ACTIVATION: gl.constexpr, PDL: gl.constexpr):
    x_scales, scales, bias = factors
    partials, flags, out, tokens, eights = target
    ROWS: gl.constexpr = 2 * stages[1].shape[3]
    HALVES: gl.constexpr = stages[0].shape[2]
    WIDTH: gl.constexpr = 8 * stages[0].shape[1]
    SUMS: gl.constexpr = gl.NVMMADistributedLayout(
        [3, 0], [gl.num_warps(), 1], [16, ROWS, 256 // stages[0].dtype.primitive_bitwidth]
    )
    BY_TOKEN: gl.constexpr = gl.BlockedLayout([8, 1], [4, 8], [1, gl.num_warps()], [0, 1])
    each, outputs = gl.arange(0, HALVES * WIDTH, gl.SliceLayout(1, SUMS))[:, None], 8 * eights
    await_stage(rings[1], gl.to_tensor(0))
    release_stage(rings[1], gl.to_tensor(0))
    for index in range(run.first // run.chunks, gl.cdiv(run.first + run.count, run.chunks)):
        strip, tile, zero, start, stop = _piece(index, run)
        last_rank = ((index + 1) * run.chunks * gl.num_programs(0) - 1) // run.blocks
        lines = paired_lines(strip * WIDTH, each, outputs, HALVES)
        if scales is not None:
            line_scales = gl.load(scales + lines)
        await_previous(PDL)
        if scales is not None and ROWS <= 64:  # early, if there are registers for them
            own, real = _tokens_of(tile, tokens, run, ROWS, SUMS)
            row_scales = gl.load(x_scales + own, real, 0.0)
        total = gl.zeros([HALVES * WIDTH, ROWS], gl.float32, SUMS)
        total = _add_blocks(total, stages, rings, start, stop)
        if zero < 0:
            stream_k.hand_over(total, partials, flags)
        else:
            total = stream_k.collect(total, partials, flags, last_rank - stream_k.own_rank())
            if scales is not None:
                if ROWS > 64:
                    row_scales = gl.load(x_scales + _tokens_of(tile, tokens, run, ROWS, SUMS)[0])
                total = total * line_scales * row_scales
            result = finish(total, bias, lines, ACTIVATION).to(out.dtype.element_ty)
            columns = strip * WIDTH + gl.arange(0, WIDTH, gl.SliceLayout(1, BY_TOKEN))[:, None]
            rows, first = _tokens_of(tile, tokens, run, ROWS, BY_TOKEN)
            inside = first & (columns < outputs)
            gl.store(out + rows * outputs + columns, gl.convert_layout(result, BY_TOKEN), inside)


@gluon.jit(do_not_specialize=["tokens", "eights", "chunks"])
def _ring_gemm(
    x, weights, factors, partials, flags, out, tokens, eights, chunks,
    STAGES: gl.constexpr, ACTIVATION: gl.constexpr, PDL: gl.constexpr,
):  # fmt: skip
    """`eights` counts the outputs. No size is a constant, so all linears share a compilation."""
    LEFT: gl.constexpr = [STAGES] + weights.block_shape  # noqa: RUF005 (Gluon has no *)
    RIGHT: gl.constexpr = [STAGES] + x.block_shape  # noqa: RUF005
    start_next(PDL)
    stages = (
        gl.allocate_shared_memory(weights.dtype, LEFT, weights.layout),
        gl.allocate_shared_memory(x.dtype, RIGHT, x.layout),
    )
    rings = make_ring(STAGES, 1), make_ring(STAGES, 1)
    hopper.fence_async_shared()
    tiles, rank = x.shape[0], stream_k.own_rank()
    blocks = gl.cdiv(eights, weights.block_shape[0]) * tiles * chunks
    first = rank * blocks // gl.num_programs(0)
    run = _Run(first, (rank + 1) * blocks // gl.num_programs(0) - first, tiles, chunks, blocks)
    target = partials, flags, out, tokens, eights
    gl.warp_specialize(
        [
            (_multiply_run, (stages, rings, run, factors, target, ACTIVATION, PDL)),
            (_load_weights, (weights, stages[0], rings[0], run)),
            (_load_inputs, (x, stages[1], rings[1], run, PDL)),
        ],
        worker_num_warps=[1, 1],
        worker_num_regs=[40, 40],
    )


def _overlapped(x: Tensor, rows: int) -> Tensor:
    """A view of the tokens as [tiles, 2, rows / 2, inputs], in which the second half ends last."""
    (tokens, inputs), half = x.shape, rows // 2
    if tokens <= half:  # too few to overlap, so TMA fills in the smallest tile's other rows
        return x[None, None]
    steps = (tokens - rows, half, 1) if tokens > rows else (tokens, tokens - half, 1)
    sizes = triton.cdiv(tokens, rows), 2, half, inputs
    return x.as_strided(sizes, (*(step * x.stride(0) for step in steps), 1))


def ring_gemm(
    x: Tensor,
    x_scales: Tensor | None,
    matrix: Matrix,
    bias: Tensor | None,
    activation: Activation | None,
) -> Tensor:
    (lines, inputs), halves = matrix.values.shape, 2 if activation and activation.gated else 1
    sizes = len(x), lines, inputs * x.element_size(), multiprocessors(x.device)
    tiling = choose_tiling(*sizes)
    programs, depth = count_programs(tiling, *sizes), tiling.depth // x.element_size()
    sharers = programs if programs != tiling.tiles(len(x), lines) else 1
    paired = matrix.values.view(halves, -1, 8, inputs).transpose(0, 1)  # as in `paired_lines`
    out = x.new_empty(len(x), lines // halves, dtype=matrix.dtype)
    _ring_gemm[(programs,)](
        swizzled(_overlapped(x, tiling.rows), [1, 2, tiling.rows // 2, depth]),
        swizzled(paired, [tiling.lines // halves // 8, halves, 8, depth]),
        (x_scales, matrix.scales, bias),
        x.new_empty(sharers, tiling.lines, tiling.rows, dtype=torch.float32),
        x.new_empty(sharers, dtype=torch.int64),
        out, len(x), len(paired), triton.cdiv(inputs, depth), tiling.stages, activation,
        num_warps=tiling.lines // 16, maxnreg=tiling.registers, **dependent_launch(x),
    )  # fmt: skip
    return out
