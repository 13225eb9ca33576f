"""Dense GEMMs with INT4 or NVFP4 weights on Hopper: a persistent, warp-specialized Gluon kernel.

Loader warps fill a ring of stages in shared memory. Two warpgroups each take one *side* of a tile's
lines, and unpack the next weights into registers while the tensor cores multiply the last.
"""

from typing import NamedTuple

import torch
import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma

from aserve.kernels.activation.reference import Activation
from aserve.kernels.dependent_launch import await_previous, dependent_launch
from aserve.kernels.gemm import stream_k
from aserve.kernels.gemm.reference import Matrix
from aserve.kernels.gemm.unpack import (
    Codes,
    align,
    finish,
    fit_depth,
    paired_lines,
    tile_scale,
    unpack,
)
from aserve.kernels.hardware import multiprocessors, runs_gluon
from aserve.kernels.ring import await_stage, claim_stage, make_ring, release_stage, swizzled

_RING_BYTES, _MOST_STAGES = 218 << 10, 8


class HopperTiling(NamedTuple):
    rows: int  # tokens
    lines: int  # of the weights, for each side
    depth: int  # inputs of a chunk


class _Ring(NamedTuple):
    inputs: gl.shared_memory_descriptor  # [stages, rows, depth]
    words: gl.shared_memory_descriptor  # [stages * sides, eights of outputs, halves, 8, depth / 8]
    steps: gl.shared_memory_descriptor  # [stages * sides, lines, words of `blocks`]
    barriers: tuple[gl.shared_memory_descriptor, ...]


@gluon.jit
def _load_inputs(x, ring, work, PDL: gl.constexpr):
    """Every store of the kernel needs these inputs first, so no other warp has to wait."""
    count, pieces = 0, stream_k.count_pieces(work)
    await_previous(PDL)
    for piece in range(pieces):
        tile, _, start, stop = stream_k.find_piece(piece, work)
        for chunk in range(start, stop):
            stage, full = claim_stage(ring.barriers, count, x.block_type.nbytes)
            at = [tile * x.block_shape[0], chunk * x.block_shape[1]]
            tma.async_copy_global_to_shared(x, at, full, ring.inputs.index(stage))
            count += 1


@gluon.jit
def _load_weights(weights, blocks, outputs, ring, work):
    words, steps = ring.words, ring.steps
    across: gl.constexpr = steps.shape[2]  # too narrow for the TMA
    layout: gl.constexpr = gl.BlockedLayout([1, min(across, 4)], [32, 1], [2, 1], [1, 0])
    each = gl.arange(0, steps.shape[1], gl.SliceLayout(1, layout))[:, None]
    blocks += gl.arange(0, across, gl.SliceLayout(0, layout))[None, :]
    count = 0
    for piece in range(stream_k.count_pieces(work)):
        _, strip, start, stop = stream_k.find_piece(piece, work)
        for chunk in range(start, stop):
            stage, full = claim_stage(ring.barriers, count, 2 * weights.block_type.nbytes)
            for side in gl.static_range(2):
                at = [(2 * strip + side) * words.shape[1], 0, 0, chunk * words.shape[4]]
                tma.async_copy_global_to_shared(weights, at, full, words.index(2 * stage + side))
                lines = paired_lines(8 * at[0], each, outputs, words.shape[2])
                sources = blocks + (lines * work.chunks + chunk) * across
                async_copy.async_copy_global_to_shared(steps.index(2 * stage + side), sources)
            async_copy.mbarrier_arrive(full, increment_count=False)
            count += 1


@gluon.constexpr_function
def _steps_layout(lines, across):
    """Each thread gets all steps of the lines of which it holds codes."""
    registers = [[0, 1 << n] for n in range(across.bit_length() - 1)] + [[8, 0]]
    lanes = [[0, 0], [0, 0], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(
        registers + [[64, 0]] * (lines // 128), lanes, [[16, 0], [32, 0]], [], [lines, across]
    )


@gluon.jit
def _halve(x):
    """The first half of the inputs and the second, of a result of `align`."""
    shape: gl.constexpr = x.shape[0], 2, x.shape[1] * x.shape[2] // 2, 1, 4
    return x.reshape(shape).permute(0, 2, 3, 4, 1).split()


@gluon.jit
def _add_chunk(total, ring, count, side, CODES: gl.constexpr, FIRST: gl.constexpr):
    """Each half is unpacked while the one before it is multiplied. The last is left running."""
    lines: gl.constexpr = total.shape[0]
    depth: gl.constexpr = ring.inputs.shape[2]
    sums: gl.constexpr = total.type.layout
    stage = await_stage(ring.barriers, count)
    words = ring.words.index(2 * stage + side).reshape([lines, depth // 8])
    blocks = ring.steps.index(2 * stage + side).load(_steps_layout(lines, ring.steps.shape[2]))
    words, blocks = align(words.load(gl.DotOperandLayout(0, sums, 1)), blocks, CODES)
    blocks = gl.convert_layout(blocks, words.type.layout, assert_trivial=True)
    words, blocks = _halve(words), _halve(blocks.broadcast_to(words.shape))
    for half in gl.static_range(2):
        left = unpack(words[half], blocks[half], CODES, ring.inputs.dtype)
        left = gl.convert_layout(left, gl.DotOperandLayout(0, sums, 2), assert_trivial=True)
        right = ring.inputs.index(stage).slice(half * depth // 2, depth // 2, 1).permute((1, 0))
        running = hopper.warpgroup_mma(left, right, total, is_async=True)
        total = hopper.warpgroup_mma_wait(1, (running,))
        if half == 0 and not FIRST:
            release_stage(ring.barriers, count - 1)
    return total


@gluon.jit
def _multiply_side(side, shared, CODES: gl.constexpr, ACTIVATION: gl.constexpr):
    ring, work, scales, bias, partials, flags, out, tokens, outputs = shared
    rows: gl.constexpr = ring.inputs.shape[1]
    halves: gl.constexpr = ring.words.shape[2]
    height: gl.constexpr = ring.steps.shape[1]
    sums: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, rows, 16])
    by_token: gl.constexpr = gl.BlockedLayout([8, 1], [4, 8], [1, 4], [0, 1])
    each = gl.arange(0, height, gl.SliceLayout(1, sums))[:, None]
    partials += side * work.sharers * (height * rows)
    flags += side * work.sharers
    count = 0
    for piece in range(stream_k.count_pieces(work)):
        tile, strip, start, stop = stream_k.find_piece(piece, work)
        first = (2 * strip + side) * (height // halves)
        lines = paired_lines(first, each, outputs, halves)
        scale = tile_scale(scales + lines, CODES, ring.inputs.dtype)
        total = gl.zeros((height, rows), gl.float32, sums)
        # With the first chunk inside the loop, ptxas would wait for each product in turn.
        total = _add_chunk(total, ring, count, side, CODES, True)
        for later in range(count + 1, count + stop - start):
            total = _add_chunk(total, ring, later, side, CODES, False)
        total = hopper.warpgroup_mma_wait(0, (total,))
        count += stop - start
        release_stage(ring.barriers, count - 1)
        if start > 0:
            stream_k.hand_over(total, partials, flags)
        else:
            total = stream_k.collect(total, partials, flags, stream_k.count_helpers(stop, work))
            result = finish(total * scale, bias, lines, ACTIVATION).to(ring.inputs.dtype)
            columns = first + gl.arange(0, height // halves, gl.SliceLayout(1, by_token))[:, None]
            row = tile * rows + gl.arange(0, rows, gl.SliceLayout(0, by_token))[None, :]
            at = out + row.to(gl.int64) * outputs + columns
            gl.store(at, gl.convert_layout(result, by_token), (row < tokens) & (columns < outputs))


@gluon.jit(do_not_specialize=["tokens", "chunks", "sharers"])
def _multiply_packed_hopper(
    x, weights, scales, blocks, bias, partials, flags, out, tokens, outputs, chunks, sharers,
    TILE: gl.constexpr, STAGES: gl.constexpr, CODES: gl.constexpr, ACTIVATION: gl.constexpr,
    PDL: gl.constexpr,
):  # fmt: skip
    words: gl.constexpr = [2 * STAGES] + weights.block_shape  # noqa: RUF005 (Gluon has no *)
    steps: gl.constexpr = 2 * STAGES, TILE.lines, TILE.depth // CODES.covered
    ring = _Ring(
        gl.allocate_shared_memory(x.dtype, [STAGES, TILE.rows, TILE.depth], x.layout),
        gl.allocate_shared_memory(gl.int32, words, weights.layout),
        gl.allocate_shared_memory(gl.int32, steps, gl.SwizzledSharedLayout(1, 1, 1, [1, 0])),
        make_ring(STAGES, READERS=2, COPIERS=64, LOADERS=2),
    )
    hopper.fence_async_shared()
    strips = gl.cdiv(outputs, 16 * weights.block_shape[0])
    work = stream_k.Work(gl.cdiv(tokens, TILE.rows), strips, chunks, sharers)
    shared = ring, work, scales, bias, partials, flags, out, tokens, outputs
    gl.warp_specialize(
        [
            (_multiply_side, (gl.to_tensor(0), shared, CODES, ACTIVATION)),
            (_multiply_side, (gl.to_tensor(1), shared, CODES, ACTIVATION)),
            (_load_weights, (weights, blocks, outputs, ring, work)),
            (_load_inputs, (x, ring, work, PDL)),
        ],
        worker_num_warps=[4, 2, 1],
        worker_num_regs=[232, 40, 40],
    )


def choose_tiling(x: Tensor, matrix: Matrix) -> HopperTiling:
    """Small tiles fill the GPU with fewer partial sums, and large ones load less from the cache."""
    tiles = triton.cdiv(len(x), 128) * triton.cdiv(len(matrix.values), 128)
    waves = tiles / multiprocessors(x.device)
    if len(x) <= 64 or waves < 0.75:
        return HopperTiling(min(max(triton.next_power_of_2(len(x)), 16), 64), 64, 256)
    return HopperTiling(128, 64 if waves < 6 else 128, 128)


def fits_hopper(x: Tensor, matrix: Matrix) -> bool:
    copyable = x.element_size() == 2 and x.shape[1] % 8 == len(matrix.values) % 16 == 0
    return copyable and runs_gluon(x.device)


def multiply_hopper(
    x: Tensor, matrix: Matrix, bias: Tensor | None, activation: Activation | None
) -> Tensor:
    (rows, height, depth), codes = choose_tiling(x, matrix), Codes.of(matrix)
    depth, chunks = fit_depth(matrix, depth)
    stage_bytes = depth * (2 * rows + height) + 8 * height * depth // codes.covered
    (lines, words), halves = matrix.values.shape, 2 if activation and activation.gated else 1
    tiles = triton.cdiv(len(x), rows) * triton.cdiv(lines, 2 * height)
    programs, sharers = stream_k.plan_programs(tiles, depth * chunks, multiprocessors(x.device))
    paired = matrix.values.view(halves, -1, 8, words).transpose(0, 1)  # as in `paired_lines`
    out = x.new_empty(len(x), lines // halves)
    partials = x.new_empty(2, sharers, height, rows, dtype=torch.float32)
    _multiply_packed_hopper[(programs,)](
        swizzled(x, [rows, depth]),
        swizzled(paired, [height // halves // 8, halves, 8, depth // 8]), matrix.scales,
        matrix.blocks, bias, partials, x.new_empty(2, sharers, dtype=torch.int64), out, len(x),
        out.shape[1], chunks, sharers, HopperTiling(rows, height, depth),
        min(_RING_BYTES // stage_bytes, _MOST_STAGES), codes, activation, **dependent_launch(x),
    )  # fmt: skip
    return out
