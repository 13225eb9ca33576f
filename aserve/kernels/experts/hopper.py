"""The grouped GEMM of a prefill with 16-bit experts, warp-specialized for Hopper in Gluon.

A program stays on its multiprocessor and takes tile after tile. One warpgroup gathers the tokens'
rows and loads the weights, running ahead into the next tile, and two multiply 64 rows each.
"""

from typing import NamedTuple

import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from aserve.kernels.activation.reference import Activation
from aserve.kernels.activation.triton import activated
from aserve.kernels.dependent_launch import await_previous, dependent_launch
from aserve.kernels.gemm.expert_groups import ExpertGroups
from aserve.kernels.gemm.reference import Matrix
from aserve.kernels.hardware import multiprocessors, runs_gluon
from aserve.kernels.ring import await_stage, claim_stage, make_ring, release_stage

_ROWS = gl.constexpr(128)  # pairs of a token and an expert
_LINES = gl.constexpr(256)  # of the weights: with a gate, half are gates and half their ups
_DEPTH = gl.constexpr(64)
_STAGES = gl.constexpr(4)
_COALESCED = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


class _Shape(NamedTuple):
    outputs: int
    inputs: int
    experts: int
    fan_out: int  # rows of the output for each row of the input
    width: int  # outputs of a tile


@gluon.jit
def _add(left, right):
    return left + right


@gluon.jit
def _count_tiles(counts, SHAPE: gl.constexpr):
    """By expert: the tiles up to its last. Each warp holds them all, and reduces them alone."""
    size: gl.constexpr = max(triton.next_power_of_2(SHAPE.experts), 32)
    experts = gl.arange(0, size, gl.BlockedLayout([size // 32], [32], [4], [0]))
    heights = gl.cdiv(gl.load(counts + experts, experts < SHAPE.experts, 0), _ROWS)
    return gl.associative_scan(heights * gl.cdiv(SHAPE.outputs, SHAPE.width), 0, _add)


@gluon.jit
def _locate(tile, ends, groups, ROWS: gl.constexpr, OFFSET: gl.constexpr, SHAPE: gl.constexpr):
    """A tile's expert, its first output, and ROWS of its pairs, with -1 past the expert's last.

    Neighbouring tiles share weights, so that those are read from memory once.
    """
    counts, members, tokens = groups
    expert = gl.sum((ends <= tile).to(gl.int32), 0)
    within = tile - gl.max(gl.where(ends <= tile, ends, 0), 0)
    count = gl.load(counts + expert)
    height = gl.cdiv(count, _ROWS)
    places = within % height * _ROWS + OFFSET + gl.arange(0, ROWS, gl.SliceLayout(1, _COALESCED))
    pairs = gl.load(members + expert * tokens + places, places < count, -1)
    return expert, within // height * SHAPE.width, pairs[:, None]


@gluon.jit
def _load(ring, stages, x, weights, groups, SHAPE: gl.constexpr):
    ends, number = _count_tiles(groups[0], SHAPE), 0
    for tile in range(gl.program_id(0), gl.max(ends, 0), gl.num_programs(0)):
        expert, column, pairs = _locate(tile, ends, groups, _ROWS, 0, SHAPE)
        at = x + (pairs // SHAPE.fan_out).to(gl.int64) * SHAPE.inputs
        at += gl.arange(0, _DEPTH, gl.SliceLayout(0, _COALESCED))[None, :]
        for start in range(0, SHAPE.inputs, _DEPTH):
            stage, full = claim_stage(ring, number, weights.block_type.nbytes)
            corner = [expert * weights.block_shape[0], column, start]
            tma.async_copy_global_to_shared(weights, corner, full, stages[1].index(stage))
            async_copy.async_copy_global_to_shared(stages[0].index(stage), at + start, pairs >= 0)
            async_copy.mbarrier_arrive(full, increment_count=False)
            number += 1


@gluon.jit
def _multiply_half(
    ring, stages, out, groups, HALF: gl.constexpr, SHAPE: gl.constexpr, ACTIVATION: gl.constexpr,
):  # fmt: skip
    rows: gl.constexpr = _ROWS // 2
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, _LINES, 16])
    ends, number = _count_tiles(groups[0], SHAPE), 0
    for tile in range(gl.program_id(0), gl.max(ends, 0), gl.num_programs(0)):
        total = gl.zeros([rows, _LINES], gl.float32, layout)
        for start in range(0, SHAPE.inputs, _DEPTH):
            stage = await_stage(ring, number)
            hopper.fence_async_shared()  # `cp.async` wrote what the tensor cores will read
            left = stages[0].index(stage).slice(HALF * rows, rows)
            right = stages[1].index(stage).reshape([_LINES, _DEPTH]).permute([1, 0])
            pending = hopper.warpgroup_mma(left, right, total, is_async=True)
            total = hopper.warpgroup_mma_wait(1, [pending])  # for the previous stage's product
            release_stage(ring, number + _STAGES - 1, start > 0)
            number += 1
        _, column, pairs = _locate(tile, ends, groups, rows, HALF * rows, SHAPE)
        total = hopper.warpgroup_mma_wait(0, [total])
        release_stage(ring, number - 1)
        if ACTIVATION is None:
            result = total
        elif ACTIVATION.gated:
            gate, up = gl.split(total.reshape(rows, 2, SHAPE.width).permute(0, 2, 1))
            result = activated(gate, up, ACTIVATION)
        else:
            result = activated(total, total, ACTIVATION)
        columns = column + gl.arange(0, SHAPE.width, gl.SliceLayout(0, _COALESCED))[None, :]
        gl.store(
            out + pairs.to(gl.int64) * SHAPE.outputs + columns,
            gl.convert_layout(result.to(out.dtype.element_ty), _COALESCED),
            (pairs >= 0) & (columns < SHAPE.outputs),
        )


@gluon.jit(do_not_specialize=["tokens"])
def _multiply_experts(
    x, weights, out, counts, members, tokens,
    SHAPE: gl.constexpr, ACTIVATION: gl.constexpr, PDL: gl.constexpr,
):  # fmt: skip
    lines: gl.constexpr = [_STAGES, _LINES // SHAPE.width, SHAPE.width, _DEPTH]
    swizzled: gl.constexpr = gl.NVMMASharedLayout(128, 16)
    stages = (
        gl.allocate_shared_memory(weights.dtype, [_STAGES, _ROWS, _DEPTH], swizzled),
        gl.allocate_shared_memory(weights.dtype, lines, weights.layout),
    )
    ring, groups = make_ring(_STAGES, 2, 128), (counts, members, tokens)
    hopper.fence_async_shared()
    await_previous(PDL)
    gl.warp_specialize(
        [
            (_multiply_half, (ring, stages, out, groups, gl.constexpr(0), SHAPE, ACTIVATION)),
            (_multiply_half, (ring, stages, out, groups, gl.constexpr(1), SHAPE, ACTIVATION)),
            (_load, (ring, stages, x, weights, groups, SHAPE)),
        ],
        worker_num_warps=[4, 4],
        worker_num_regs=[216, 72],
    )


def fits_hopper(stack: Matrix) -> bool:
    """Whether `multiply_experts` takes these weights."""
    weights = stack.values
    plain = stack.format == "plain" and stack.bias is None and weights.element_size() == 2
    whole = weights.shape[2] % _DEPTH.value == 0
    return plain and whole and runs_gluon(weights.device)


def multiply_experts(
    x: Tensor, stack: Matrix, groups: ExpertGroups, activation: Activation | None = None
) -> Tensor:
    """A row for each pair of a token and an expert."""
    halves = 2 if activation and activation.gated else 1
    (experts, lines, inputs), (pairs, counts, members) = stack.values.shape, groups
    shape = _Shape(lines // halves, inputs, experts, pairs // len(x), _LINES.value // halves)
    weights = TensorDescriptor.from_tensor(
        stack.values.view(-1, shape.outputs, inputs),
        [halves, shape.width, _DEPTH.value],
        gl.NVMMASharedLayout(128, 16, rank=3),
    )
    out = x.new_empty(pairs, shape.outputs)
    _multiply_experts[(multiprocessors(x.device),)](
        x, weights, out, counts, members, members.shape[1], shape, activation, num_warps=4,
        **dependent_launch(x),
    )  # fmt: skip
    return out
