"""Experts in five launches: route, group, two GEMMs and the sum. A lone token needs no groups.

Token rows are never moved: the GEMMs read and write them through each expert's list of pairs.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.activation.reference import Activation
from aserve.kernels.dependent_launch import await_previous, dependent_launch
from aserve.kernels.experts.mxfp4 import multiply_mxfp4
from aserve.kernels.experts.reference import Choices, Routing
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
_NEVER = tl.constexpr(float("-inf"))


@triton.jit
def _route(
    logits, bias, experts, shares, scale,
    COUNT: tl.constexpr, CHOICES: tl.constexpr, ALWAYS: tl.constexpr, SIGMOID: tl.constexpr,
    NORMALIZE: tl.constexpr, GROUPS: tl.constexpr, OPEN: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    await_previous(PDL)
    token = tl.program_id(0)
    each = tl.arange(0, triton.next_power_of_2(COUNT))
    scores = tl.load(logits + token * COUNT + each, each < COUNT, _NEVER).to(tl.float32)
    if SIGMOID:
        scores = tl.sigmoid(scores)
    else:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    scores = tl.where(scores >= 0, scores, 0.0)  # padding may be NaN, and must still choose well
    merits = scores
    if bias is not None:
        merits += tl.load(bias + each, each < COUNT)
    merits = tl.where(each < COUNT, merits, _NEVER)
    if OPEN < GROUPS:
        groups = tl.arange(0, triton.next_power_of_2(GROUPS))
        belongs = groups[:, None] == (each // (COUNT // GROUPS))[None, :]
        grouped = tl.where(belongs, merits[None, :], _NEVER)
        worth, leader = tl.max(grouped, 1, return_indices=True)
        if SIGMOID:
            worth += tl.max(tl.where(each[None, :] == leader[:, None], _NEVER, grouped), 1)
        shut = each >= 0
        for _ in tl.static_range(OPEN):
            best = tl.argmax(worth, 0)
            worth = tl.where(groups == best, _NEVER, worth)
            shut &= each // (COUNT // GROUPS) != best
        merits = tl.where(shut, _NEVER, merits)
    places = tl.arange(0, triton.next_power_of_2(CHOICES + ALWAYS))
    chosen = COUNT - CHOICES + places
    taken = tl.zeros(places.shape, tl.float32)
    for place in tl.static_range(CHOICES):
        best = tl.argmax(merits, 0)
        merits = tl.where(each == best, _NEVER, merits)
        chosen = tl.where(places == place, best, chosen)
        taken = tl.where(places == place, tl.sum(tl.where(each == best, scores, 0.0)), taken)
    if NORMALIZE:
        taken /= tl.sum(taken) + 1e-20
    at, inside = token * (CHOICES + ALWAYS) + places, places < CHOICES + ALWAYS
    tl.store(experts + at, chosen, inside)
    tl.store(shares + at, tl.where(places < CHOICES, taken * scale, 1.0), inside)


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


def route(logits: Tensor, bias: Tensor | None, rule: Routing, always: int) -> Choices:
    shape = len(logits), rule.per_token + always
    choices = Choices(*(logits.new_empty(shape, dtype=t) for t in (torch.int32, torch.float32)))
    _route[(len(logits),)](
        logits, bias, *choices, rule.scale, rule.count, rule.per_token, always, rule.sigmoid,
        rule.normalize, rule.groups, rule.groups_per_token, num_warps=1, **dependent_launch(logits),
    )  # fmt: skip
    return choices


def group_pairs(experts: Tensor, count: int) -> ExpertGroups:
    tokens, pairs = len(experts), experts.numel()
    counts, members = experts.new_empty(count), experts.new_empty(count, tokens)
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
    if gate_up.format == "mxfp4":
        hidden = multiply_mxfp4(operands(x, gate_up)[0], gate_up, groups, activation)
        return weighted_sum(multiply_mxfp4(hidden, down, groups), choices)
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
