"""Experts in MXFP4 for large steps on Hopper: a persistent, warp-specialized GEMM in Gluon.

One warpgroup fills a ring of stages, and two multiply half of its weights each. Those two share no
barrier, so one expands its weights while the other has the tensor cores. That leaves the first too
few registers to gather rows, so the tokens are first copied into whole tiles for each expert.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from aserve.kernels.activation.reference import Activation
from aserve.kernels.activation.triton import activated
from aserve.kernels.dependent_launch import await_previous, dependent_launch
from aserve.kernels.experts.mxfp4_unpack import unpack
from aserve.kernels.gemm.expert_groups import ExpertGroups, find_tile
from aserve.kernels.gemm.reference import Matrix
from aserve.kernels.hardware import multiprocessors
from aserve.kernels.ring import await_stage, claim_stage, make_ring, release_stage

_ROWS = gl.constexpr(128)  # tokens of a full tile
_LINES = gl.constexpr(128)  # of the weights, for each warpgroup that multiplies
_DEPTH = gl.constexpr(128)  # inputs, which share one word of exponents
_STAGES = gl.constexpr(4)
_LOW, _HIGH = gl.constexpr(0), gl.constexpr(1)  # the sides of a stage's weights
_SIZES = 2  # of tiles: an expert's last is mostly padding, and takes the least halving that fits
_COPIED_ROWS, _COPIED_COLUMNS = 16, 512  # at a time


class _Shape(NamedTuple):
    outputs: int
    halves: int  # 2 where an expert has gates above ups
    width: int  # outputs of one warpgroup
    strips: int  # of the outputs, one for each work item of a tile
    chunks: int  # of the inputs


@triton.jit(do_not_specialize=["tokens"])
def _copy_tiles(
    x, counts, members, copies, owners, sizes, pairs, tokens,
    K: tl.constexpr, EXPERTS: tl.constexpr, FAN_OUT: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Also lists each tile's expert and number of rows, and each row's pair."""
    await_previous(PDL)
    tile, within = tl.program_id(0), tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    expert, earlier = find_tile(counts, tile, EXPERTS, _ROWS)
    size = tl.minimum(tl.load(counts + expert, expert < EXPERTS, 0) - earlier, _ROWS)
    tl.store(owners + tile, expert)
    tl.store(sizes + tile, size)
    real, rows = within < size, tile * _ROWS + within
    pair = tl.load(members + expert * tokens + earlier + within, real, 0)
    tl.store(pairs + rows, pair)
    for start in range(0, K, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)[None, :]
        inside = real & (columns < K)
        values = tl.load(x + (pair // FAN_OUT).to(tl.int64) * K + columns, inside)
        tl.store(copies + rows.to(tl.int64) * K + columns, values, inside)


@gluon.jit
def _lines(expert, column, each, SHAPE: gl.constexpr):
    """A warpgroup's gates lie above their ups, where the same threads hold both of a pair."""
    half = expert.to(gl.int64) * SHAPE.halves + each // SHAPE.width
    return half * SHAPE.outputs + gl.minimum(column + each % SHAPE.width, SHAPE.outputs - 1)


@gluon.jit
def _load(x, weights, blocks, tiles, stages, SHAPE: gl.constexpr):
    owners, sizes, count = tiles
    ring, inputs, words, exponents = stages
    each = gl.arange(0, _LINES, gl.BlockedLayout([1], [32], [4], [0]))
    number = 0
    for item in range(gl.program_id(0), count * SHAPE.strips, gl.num_programs(0)):
        tile, column = item // SHAPE.strips, item % SHAPE.strips * 2 * SHAPE.width
        expert = gl.load(owners + tile)
        for chunk in range(gl.where(gl.load(sizes + tile) > 0, SHAPE.chunks, 0)):
            stage, full = claim_stage(
                ring, number, x.block_type.nbytes + 2 * weights.block_type.nbytes
            )
            at = [tile * _ROWS, chunk * _DEPTH]
            tma.async_copy_global_to_shared(x, at, full, inputs.index(stage))
            for side in gl.static_range(2):
                first = column + side * SHAPE.width
                corner = [expert * SHAPE.halves, first, chunk * (_DEPTH // 8)]
                tma.async_copy_global_to_shared(
                    weights, corner, full, words.index(2 * stage + side)
                )
                sources = blocks + _lines(expert, first, each, SHAPE) * SHAPE.chunks + chunk
                async_copy.async_copy_global_to_shared(exponents.index(2 * stage + side), sources)
            async_copy.mbarrier_arrive(full, increment_count=False)
            number += 1


@gluon.jit
def _add_up(stages, first, ROWS: gl.constexpr, SIDE: gl.constexpr, CHUNKS: gl.constexpr):
    """[lines, ROWS]: the product of the ring's blocks from `first` on."""
    ring, inputs, words, exponents = stages
    sums: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, ROWS, 16])
    by_word: gl.constexpr = gl.DotOperandLayout(0, sums, 1)
    shifts = gl.arange(0, _DEPTH // 8, gl.SliceLayout(0, by_word))[None, :] // 4 * 8
    total = gl.zeros((_LINES, ROWS), gl.float32, sums)
    for number in range(first, first + CHUNKS):
        stage = await_stage(ring, number)
        codes = words.index(2 * stage + SIDE).reshape([_LINES, _DEPTH // 8]).load(by_word)
        packed = exponents.index(2 * stage + SIDE).load(gl.SliceLayout(1, by_word))
        steps = (packed[:, None] >> shifts & 255).reshape(_LINES, 4, 4)
        left = unpack(codes.reshape(_LINES, 4, 4), steps, gl.bfloat16, True)
        left = gl.convert_layout(left, gl.DotOperandLayout(0, sums, 2), assert_trivial=True)
        right = inputs.index(stage).slice(0, ROWS).permute((1, 0))
        running = hopper.warpgroup_mma(left, right, total, is_async=True)
        total, left = hopper.warpgroup_mma_wait(0, (running, left))
        release_stage(ring, number)
    return total


@gluon.jit
def _store(
    total, target, tile, size, expert, column, SHAPE: gl.constexpr, ACTIVATION: gl.constexpr
):
    scales, bias, out, pairs = target
    height: gl.constexpr = total.shape[1]
    by_token: gl.constexpr = gl.BlockedLayout([8, 1], [8, 4], [1, 4], [0, 1])
    within = gl.arange(0, height, gl.SliceLayout(0, by_token))[None, :]
    rows = tile * _ROWS + within
    if pairs is not None:
        rows = gl.load(pairs + rows)
    each = gl.arange(0, _LINES, gl.SliceLayout(1, total.type.layout))[:, None]
    lines = _lines(expert, column, each, SHAPE)
    total *= gl.load(scales + lines)
    if bias is not None:
        total += gl.load(bias + lines).to(gl.float32)
    if ACTIVATION is not None:
        gate, up = total.reshape(2, _LINES // 2, height).permute(1, 2, 0).split()
        total = activated(gate, up, ACTIVATION)
    columns = column + gl.arange(0, total.shape[0], gl.SliceLayout(1, by_token))[:, None]
    gl.store(
        out + rows.to(gl.int64) * SHAPE.outputs + columns,
        gl.convert_layout(total.to(gl.bfloat16), by_token),
        (within < size) & (columns < SHAPE.outputs),
    )


@gluon.jit
def _compute(
    scales, bias, out, pairs, tiles, stages,
    SIDE: gl.constexpr, SHAPE: gl.constexpr, SIZES: gl.constexpr, ACTIVATION: gl.constexpr,
):  # fmt: skip
    owners, sizes, count = tiles
    number = 0
    for item in range(gl.program_id(0), count * SHAPE.strips, gl.num_programs(0)):
        tile, column = item // SHAPE.strips, (item % SHAPE.strips * 2 + SIDE) * SHAPE.width
        expert, size = gl.load(owners + tile), gl.load(sizes + tile)
        for halvings in gl.static_range(SIZES):
            least = 0 if halvings == SIZES - 1 else _ROWS >> halvings + 1
            if (size > least) & (size <= _ROWS >> halvings):
                total = _add_up(stages, number, _ROWS >> halvings, SIDE, SHAPE.chunks)
                _store(
                    total, (scales, bias, out, pairs), tile, size, expert, column, SHAPE, ACTIVATION
                )
                number += SHAPE.chunks


@gluon.jit(do_not_specialize=["count"])
def _multiply_mxfp4_tiles(
    x, weights, scales, blocks, bias, out, pairs, owners, sizes, count,
    SHAPE: gl.constexpr, SIZES: gl.constexpr, ACTIVATION: gl.constexpr, PDL: gl.constexpr,
):  # fmt: skip
    flat: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    box: gl.constexpr = weights.block_shape
    stages = (
        make_ring(_STAGES, 2, _LINES),
        gl.allocate_shared_memory(x.dtype, [_STAGES, _ROWS, _DEPTH], x.layout),
        gl.allocate_shared_memory(gl.int32, [2 * _STAGES, box[0], box[1], box[2]], weights.layout),
        gl.allocate_shared_memory(gl.int32, [2 * _STAGES, _LINES], flat),
    )
    hopper.fence_async_shared()
    await_previous(PDL)
    tiles = owners, sizes, count
    gl.warp_specialize(
        [
            (_compute, (scales, bias, out, pairs, tiles, stages, _LOW, SHAPE, SIZES, ACTIVATION)),
            (_compute, (scales, bias, out, pairs, tiles, stages, _HIGH, SHAPE, SIZES, ACTIVATION)),
            (_load, (x, weights, blocks, tiles, stages, SHAPE)),
        ],
        [4, 4],
        [232, 40],
    )


def _multiply(
    x: Tensor, stack: Matrix, tiles: tuple[Tensor, Tensor], out: Tensor, pairs: Tensor | None,
    activation: Activation | None,
) -> Tensor:  # fmt: skip
    """With `pairs`, the rows of `out` are in their order, and else in that of the tiles."""
    outputs, halves = out.shape[1], 2 if activation else 1
    rows, width, depth = _ROWS.value, _LINES.value // halves, _DEPTH.value
    strips, chunks = triton.cdiv(outputs, 2 * width), triton.cdiv(x.shape[1], depth)
    weights = stack.values.view(-1, outputs, stack.values.shape[2])
    box, layout = [halves, width, depth // 8], gl.NVMMASharedLayout(64, 32, rank=3)
    _multiply_mxfp4_tiles[(multiprocessors(x.device),)](
        TensorDescriptor.from_tensor(x, [rows, depth], gl.NVMMASharedLayout(128, 16)),
        TensorDescriptor.from_tensor(weights, box, layout), stack.scales, stack.blocks, stack.bias,
        out, pairs, *tiles, len(x) // rows, _Shape(outputs, halves, width, strips, chunks), _SIZES,
        activation, **dependent_launch(x),
    )  # fmt: skip
    return out


def run_tiled_experts(
    x: Tensor, gate_up: Matrix, down: Matrix, groups: ExpertGroups, activation: Activation
) -> Tensor:
    """A row for each pair of a token and an expert. `x` is in BF16, and the activation is gated."""
    (count, counts, members), experts, height = groups, len(down.values), _ROWS.value
    most = count // height + experts
    copies, pairs = x.new_empty(most * height, x.shape[1]), members.new_empty(most * height)
    tiles = members.new_empty(most), members.new_empty(most)
    _copy_tiles[(most, height // _COPIED_ROWS)](
        x, counts, members, copies, *tiles, pairs, len(x), x.shape[1], experts, count // len(x),
        _COPIED_ROWS, _COPIED_COLUMNS, **dependent_launch(x),
    )  # fmt: skip
    hidden = x.new_empty(len(copies), gate_up.values.shape[1] // 2)
    _multiply(copies, gate_up, tiles, hidden, None, activation)
    del copies  # so that the results can take their memory
    return _multiply(hidden, down, tiles, x.new_empty(count, down.values.shape[1]), pairs, None)
