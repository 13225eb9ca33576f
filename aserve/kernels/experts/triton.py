"""Experts in four launches: group, two GEMMs and the sum. A lone token needs no groups.

Token rows are never moved: the GEMMs read and write them through each expert's list of pairs.
"""

import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.activation.reference import Activation
from aserve.kernels.dependent_launch import await_previous, dependent_launch
from aserve.kernels.experts.hopper import fits_hopper, multiply_experts
from aserve.kernels.experts.mxfp4 import multiply_mxfp4
from aserve.kernels.experts.reference import Choices
from aserve.kernels.gemm.reference import GemmInput, Matrix
from aserve.kernels.gemm.triton import ExpertGroups, Tiling, choose_tiling, launch, operands

# Tilings, by the largest number of tokens for the average expert that each is used for.
GATE_UP = {
    1: Tiling(16, 64, 128, 4, 4),
    8: Tiling(16, 64, 256, 4, 3),
    18: Tiling(32, 64, 128, 4, 4),
    56: Tiling(64, 128, 128, 4, 3),
    1 << 31: Tiling(128, 128, 128, 8, 4),
}
DOWN = {
    8: Tiling(16, 64, 256, 4, 3),
    18: Tiling(32, 64, 256, 4, 3),
    56: Tiling(64, 128, 128, 4, 3, True),
    1 << 31: Tiling(128, 256, 128, 8, 4, True),
}
_SUM_BLOCK = 1024


@triton.jit(do_not_specialize=["pairs", "tokens"])
def _group(
    experts, counts, members, pairs, tokens, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    await_previous(PDL)
    expert, count = tl.program_id(0), 0
    for start in range(0, pairs, BLOCK):
        pair = start + tl.arange(0, BLOCK)
        mine = (tl.load(experts + pair, pair < pairs, -1) == expert).to(tl.int32)
        tl.store(members + expert * tokens + count + tl.cumsum(mine) - 1, pair, mine > 0)
        count += tl.sum(mine)
    tl.store(counts + expert, count)
    tl.store(counts + tl.num_programs(0), 0, expert == 0)


@triton.jit
def _sum(
    results, experts, shares, rows, out,
    CHOICES: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    await_previous(PDL)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for place in tl.static_range(CHOICES):
        pair = token * CHOICES + place
        row = pair if rows is None else tl.load(rows + pair).to(tl.int64)
        result = tl.load(results + row * WIDTH + columns, columns < WIDTH).to(tl.float32)
        total += tl.where(tl.load(experts + pair) >= 0, result * tl.load(shares + pair), 0.0)
    tl.store(out + token * WIDTH + columns, total, columns < WIDTH)


def group_pairs(experts: Tensor, count: int) -> ExpertGroups:
    tokens, pairs = len(experts), experts.numel()
    counts, members = experts.new_empty(count + 1), experts.new_empty(count, tokens)
    block, warps = (1024, 4) if pairs <= 2048 else (8192, 16)
    _group[(count,)](
        experts, counts, members, pairs, tokens, block, num_warps=warps,
        **dependent_launch(experts),
    )  # fmt: skip
    return ExpertGroups(pairs, counts, members)


def weighted_sum(results: Tensor, choices: Choices, rows: Tensor | None = None) -> Tensor:
    """`rows` says where each pair's result is, if not in the order of the pairs."""
    (tokens, per_token), width = choices.experts.shape, results.shape[1]
    out = results.new_empty(tokens, width)
    _sum[(tokens, triton.cdiv(width, _SUM_BLOCK))](
        results, *choices, rows, out, per_token, width, _SUM_BLOCK, **dependent_launch(out),
    )  # fmt: skip
    return out


def mix_experts(
    x: GemmInput, choices: Choices, gate_up: Matrix, down: Matrix, activation: Activation
) -> Tensor:
    experts, count = choices.experts, len(down.values)
    lone = len(experts) == 1
    groups = ExpertGroups(experts.numel(), None, experts) if lone else group_pairs(experts, count)
    specialized = fits_hopper(gate_up, groups) and fits_hopper(down, groups)
    if specialized or gate_up.format == "mxfp4":
        multiply = multiply_experts if specialized else multiply_mxfp4
        hidden = multiply(operands(x, gate_up)[0], gate_up, groups, activation)
        return weighted_sum(multiply(hidden, down, groups), choices)
    first, second = (choose_tiling(each, groups.pairs / count) for each in (GATE_UP, DOWN))
    inner = launch(
        *operands(x, gate_up),
        gate_up,
        first,
        bias=gate_up.bias,
        groups=groups,
        activation=activation,
    )
    return weighted_sum(launch(*inner, down, second, bias=down.bias, groups=groups)[0], choices)
