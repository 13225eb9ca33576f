"""The grouped GEMM of experts in 16 bits or MXFP4, warp-specialized for Hopper in Gluon.

A program stays on its multiprocessor and takes tile after tile. One warpgroup gathers the tokens'
rows and loads the weights, running ahead into the next tile. Two others each multiply one *side*
of the tile's lines. They compute the transposed output, so that few tokens make a small product.

Tiles differ in cost, so a program draws its next one from a counter.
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
from aserve.kernels.experts.mxfp4 import expand_blocks
from aserve.kernels.gemm.expert_groups import ExpertGroups
from aserve.kernels.gemm.reference import Matrix
from aserve.kernels.gemm.unpack import finish, paired_lines
from aserve.kernels.hardware import multiprocessors, runs_gluon
from aserve.kernels.ring import await_stage, claim_stage, make_ring, release_stage, swizzled


class _Tiling(NamedTuple):
    rows: int  # pairs of a token and an expert
    lines: int  # of the weights, for each side
    depth: int  # inputs of a chunk
    sizes: int  # an expert's last tile takes the least of this many halvings that holds it


# By format, and by the number of tokens for the average expert above which each is used.
_TILINGS = {
    "plain": {40: _Tiling(128, 128, 64, 3), 0: _Tiling(64, 64, 128, 2)},
    "mxfp4": {10: _Tiling(128, 128, 128, 3)},
}
_STAGES = gl.constexpr(4)
_STEP = gl.constexpr(64)  # inputs of one product: two blocks of MXFP4
_COALESCED = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
_FLAT = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


class _Shape(NamedTuple):
    outputs: int
    inputs: int
    experts: int
    fan_out: int  # rows of the output for each row of the input
    halves: int  # 2 where an expert has gates above ups
    width: int  # outputs of one side
    chunks: int


class _Stages(NamedTuple):
    inputs: gl.shared_memory_descriptor  # [stages, rows, depth]
    weights: gl.shared_memory_descriptor  # [stages * sides, 1, eights of outputs, halves, 8, depth]
    exponents: gl.shared_memory_descriptor  # [stages, sides * lines]: one word covers a chunk
    # The next tile, by the number of this one's last chunk. It is written before that chunk's stage
    # is free, so it needs two laps of room.
    drawn: gl.shared_memory_descriptor


@gluon.jit
def _add(left, right):
    return left + right


@gluon.jit
def _count_tiles(counts, SHAPE: gl.constexpr, TILE: gl.constexpr):
    """By expert: the tiles up to its last. Each warp holds them all, and reduces them alone."""
    size: gl.constexpr = max(triton.next_power_of_2(SHAPE.experts), 32)
    experts = gl.arange(0, size, gl.BlockedLayout([size // 32], [32], [4], [0]))
    heights = gl.cdiv(gl.load(counts + experts, experts < SHAPE.experts, 0), TILE.rows)
    return gl.associative_scan(heights * gl.cdiv(SHAPE.outputs, 2 * SHAPE.width), 0, _add)


@gluon.jit
def _locate(tile, ends, groups, SHAPE: gl.constexpr, TILE: gl.constexpr):
    """A tile's expert, its first output, where its pairs are listed, and how many they are.

    Neighbouring tiles share weights, so that those are read from memory once.
    """
    counts, members, tokens = groups
    expert = gl.sum((ends <= tile).to(gl.int32), 0)
    within = tile - gl.max(gl.where(ends <= tile, ends, 0), 0)
    count = gl.load(counts + expert)
    height = gl.cdiv(count, TILE.rows)
    earlier = within % height * TILE.rows
    listed = members + expert * tokens + earlier
    return expert, within // height * 2 * SHAPE.width, listed, min(count - earlier, TILE.rows)


@gluon.jit
def _draw_tile(counter, tiles, slot):
    """Each tile draws once. The last draw clears the counter for the next GEMM."""
    ticket = gl.atomic_add(counter, 1, sem="relaxed")
    gl.store(counter, 0, ticket == tiles - 1)
    slot.store(gl.full([1], gl.num_programs(0) + ticket, gl.int32, _FLAT))
    gl.thread_barrier()
    return gl.num_programs(0) + ticket


@gluon.jit
def _load(ring, stages, x, weights, blocks, groups, SHAPE: gl.constexpr, TILE: gl.constexpr):
    """A tile's chunks go from its last inputs to its first: see `_multiply_tile`."""
    within = gl.arange(0, TILE.rows, gl.SliceLayout(1, _COALESCED))[:, None]
    across = gl.arange(0, TILE.depth, gl.SliceLayout(0, _COALESCED))[None, :]
    ends, tile, number = _count_tiles(groups[0], SHAPE, TILE), gl.program_id(0), 0
    tiles = gl.max(ends, 0)
    while tile < tiles:
        expert, column, listed, count = _locate(tile, ends, groups, SHAPE, TILE)
        pairs = gl.load(listed + within, within < count, 0)
        sources = x + (pairs // SHAPE.fan_out).to(gl.int64) * SHAPE.inputs + across
        each = gl.arange(0, 2 * TILE.lines, _FLAT)
        lines = paired_lines(column, each, SHAPE.outputs, SHAPE.halves)
        lines += expert * SHAPE.halves * SHAPE.outputs
        for done in range(SHAPE.chunks):
            chunk = SHAPE.chunks - 1 - done
            if chunk == 0:
                slot = stages.drawn.index(number % (2 * _STAGES))
                tile = _draw_tile(groups[0] + SHAPE.experts, tiles, slot)
            stage, full = claim_stage(ring, number, 2 * weights.block_type.nbytes)
            for side in gl.static_range(2):
                eight = (column + side * SHAPE.width) // 8
                corner = [expert, eight, 0, 0, chunk * weights.block_shape[4]]
                target = stages.weights.index(2 * stage + side)
                tma.async_copy_global_to_shared(weights, corner, full, target)
            real = within < count
            if SHAPE.inputs % TILE.depth:
                real &= across < SHAPE.inputs - chunk * TILE.depth
            target = stages.inputs.index(stage)
            async_copy.async_copy_global_to_shared(target, sources + chunk * TILE.depth, real)
            if blocks is not None:
                at = blocks + lines * SHAPE.chunks + chunk
                async_copy.async_copy_global_to_shared(stages.exponents.index(stage), at)
            async_copy.mbarrier_arrive(full, increment_count=False)
            number += 1


@gluon.jit
def _expand_step(words, exponents, STEP: gl.constexpr, SUMS: gl.constexpr):
    """One step of a chunk of MXFP4, as the tensor cores' left operand."""
    by_word: gl.constexpr = gl.DotOperandLayout(0, SUMS, 1)
    by_block: gl.constexpr = words.shape[0], 2, 4
    codes = words.slice(STEP * 8, 8, 1).load(by_word).to(gl.uint32, bitcast=True)
    shifts = 8 * (2 * STEP + gl.arange(0, 8, gl.SliceLayout(0, by_word))[None, :] // 4)
    steps = exponents.load(gl.SliceLayout(1, by_word))[:, None] >> shifts & 255
    left = expand_blocks(codes.reshape(by_block), steps.reshape(by_block), gl.bfloat16, True)
    return gl.convert_layout(left, gl.DotOperandLayout(0, SUMS, 2), assert_trivial=True)


@gluon.jit
def _add_chunk(
    total, ring, stages, number, SIDE: gl.constexpr, INPUTS: gl.constexpr, FIRST: gl.constexpr
):
    """Each step is expanded while the one before it is multiplied. The last is left running."""
    lines: gl.constexpr = total.shape[0]
    sums: gl.constexpr = total.type.layout
    stage = await_stage(ring, number)
    hopper.fence_async_shared()  # `cp.async` wrote what the tensor cores will read
    weights = stages.weights.index(2 * stage + SIDE).reshape([lines, stages.weights.shape[5]])
    inputs = stages.inputs.index(stage).slice(0, total.shape[1])
    for step in gl.static_range((INPUTS + _STEP - 1) // _STEP):
        if weights.dtype == gl.int32:
            exponents = stages.exponents.index(stage).slice(SIDE * lines, lines)
            left = _expand_step(weights, exponents, step, sums)
        else:
            left = weights.slice(step * _STEP, _STEP, 1)
        right = inputs.slice(step * _STEP, _STEP, 1).permute((1, 0))
        running = hopper.warpgroup_mma(left, right, total, is_async=True)
        total = hopper.warpgroup_mma_wait(1, (running,))
        if step == 0 and not FIRST:
            release_stage(ring, number - 1)
    return total


@gluon.jit
def _multiply_tile(
    shared, number, place, ROWS: gl.constexpr, SIDE: gl.constexpr, SHAPE: gl.constexpr,
    TILE: gl.constexpr, ACTIVATION: gl.constexpr,
):  # fmt: skip
    """Returns the program's next tile."""
    ring, stages, scales, bias, out = shared
    expert, column, listed, count = place
    sums: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, ROWS, 16])
    lanes: gl.constexpr = min(SHAPE.width // 8, 8)
    by_token: gl.constexpr = gl.BlockedLayout([8, 1], [lanes, 32 // lanes], [1, 4], [0, 1])
    column += SIDE * SHAPE.width
    each = gl.arange(0, TILE.lines, gl.SliceLayout(1, sums))[:, None]
    lines = paired_lines(column, each, SHAPE.outputs, SHAPE.halves)
    lines += expert * SHAPE.halves * SHAPE.outputs
    scale = 1.0 if scales is None else gl.load(scales + lines)
    total = gl.zeros([each.shape[0], ROWS], gl.float32, sums)
    # With the first chunk inside the loop, ptxas would wait for each product in turn. As it has
    # code of its own, it is the one that may be short.
    short: gl.constexpr = SHAPE.inputs - (SHAPE.chunks - 1) * TILE.depth
    total = _add_chunk(total, ring, stages, number, SIDE, short, True)
    last = number + SHAPE.chunks - 1
    for later in range(number + 1, last + 1):
        total = _add_chunk(total, ring, stages, later, SIDE, TILE.depth, False)
    within = gl.arange(0, ROWS, gl.SliceLayout(0, by_token))[None, :]
    pairs = gl.load(listed + within, within < count, 0)
    offset = 0.0 if bias is None else gl.load(bias + lines).to(gl.float32)
    following = gl.max(stages.drawn.index(last % (2 * _STAGES)).load(_FLAT), 0)
    total = hopper.warpgroup_mma_wait(0, (total,))
    release_stage(ring, last)
    result = finish(total * scale + offset, None, lines, ACTIVATION).to(out.dtype.element_ty)
    columns = column + gl.arange(0, SHAPE.width, gl.SliceLayout(1, by_token))[:, None]
    gl.store(
        out + pairs.to(gl.int64) * SHAPE.outputs + columns,
        gl.convert_layout(result, by_token),
        (within < count) & (columns < SHAPE.outputs),
    )
    return following


@gluon.jit
def _multiply_side(
    shared, groups, SIDE: gl.constexpr, SHAPE: gl.constexpr, TILE: gl.constexpr,
    ACTIVATION: gl.constexpr,
):  # fmt: skip
    ends, tile, number = _count_tiles(groups[0], SHAPE, TILE), gl.program_id(0), 0
    tiles = gl.max(ends, 0)
    while tile < tiles:
        place = _locate(tile, ends, groups, SHAPE, TILE)
        for size in gl.static_range(gl.constexpr(TILE.sizes)):
            least = 0 if size == TILE.sizes - 1 else TILE.rows >> size + 1
            if (least < place[3]) & (place[3] <= TILE.rows >> size):
                tile = _multiply_tile(
                    shared, number, place, gl.constexpr(TILE.rows >> size), SIDE, SHAPE, TILE,
                    ACTIVATION,
                )  # fmt: skip
        number += SHAPE.chunks


@gluon.jit(do_not_specialize=["tokens"])
def _multiply_experts(
    x, weights, scales, blocks, bias, out, counts, members, tokens,
    SHAPE: gl.constexpr, TILE: gl.constexpr, ACTIVATION: gl.constexpr, PDL: gl.constexpr,
):  # fmt: skip
    flat: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    rows: gl.constexpr = [_STAGES, TILE.rows, TILE.depth]
    lines: gl.constexpr = [2 * _STAGES] + weights.block_shape  # noqa: RUF005 (Gluon has no *)
    stages = _Stages(
        gl.allocate_shared_memory(out.dtype.element_ty, rows, gl.NVMMASharedLayout(128, 16)),
        gl.allocate_shared_memory(weights.dtype, lines, weights.layout),
        gl.allocate_shared_memory(gl.int32, [_STAGES, 2 * TILE.lines], flat),
        gl.allocate_shared_memory(gl.int32, [2 * _STAGES, 1], flat),
    )
    ring, groups = make_ring(_STAGES, 2, 128), (counts, members, tokens)
    hopper.fence_async_shared()
    await_previous(PDL)
    shared = ring, stages, scales, bias, out
    gl.warp_specialize(
        [
            (_multiply_side, (shared, groups, gl.constexpr(0), SHAPE, TILE, ACTIVATION)),
            (_multiply_side, (shared, groups, gl.constexpr(1), SHAPE, TILE, ACTIVATION)),
            (_load, (ring, stages, x, weights, blocks, groups, SHAPE, TILE)),
        ],
        worker_num_warps=[4, 4],
        worker_num_regs=[224, 56],
    )


def _choose_tiling(stack: Matrix, groups: ExpertGroups) -> _Tiling | None:
    tilings, average = _TILINGS.get(stack.format, {}), groups.pairs / len(stack.values)
    return next((tiling for least, tiling in tilings.items() if average > least), None)


def fits_hopper(stack: Matrix, groups: ExpertGroups) -> bool:
    """Whether `multiply_experts` takes these weights, for this many tokens."""
    weights = stack.values
    if groups.counts is None or not _choose_tiling(stack, groups):
        return False
    narrow = stack.dtype == torch.bfloat16 or weights.dtype == torch.float16
    copyable = weights.shape[1] % 16 == weights.shape[2] * weights.element_size() % 16 == 0
    return narrow and copyable and runs_gluon(weights.device)


def multiply_experts(
    x: Tensor, stack: Matrix, groups: ExpertGroups, activation: Activation | None = None
) -> Tensor:
    """A row for each pair of a token and an expert."""
    tiling, halves = _choose_tiling(stack, groups), 2 if activation and activation.gated else 1
    assert tiling is not None
    (experts, lines, row), (pairs, counts, members) = stack.values.shape, groups
    inputs, width = x.shape[1], tiling.lines // halves
    chunks, depth = triton.cdiv(inputs, tiling.depth), tiling.depth * row // inputs
    shape = _Shape(lines // halves, inputs, experts, pairs // len(x), halves, width, chunks)
    weights = swizzled(
        stack.values.view(experts, halves, -1, 8, row).transpose(1, 2),  # as in `paired_lines`
        [1, width // 8, halves, 8, depth],
    )
    out = x.new_empty(pairs, shape.outputs)
    _multiply_experts[(multiprocessors(x.device),)](
        x, weights, stack.scales, stack.blocks, stack.bias, out, counts, members, members.shape[1],
        shape, tiling, activation, num_warps=4, **dependent_launch(x),
    )  # fmt: skip
    return out
