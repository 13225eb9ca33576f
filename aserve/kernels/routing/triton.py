"""Routing in one launch, a token to a program."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.dependent_launch import await_previous, dependent_launch
from aserve.kernels.experts.reference import Choices, Routing

_NEVER = tl.constexpr(float("-inf"))


@triton.jit
def _score(logits, each, COUNT: tl.constexpr, SCORING: tl.constexpr):
    scores = tl.load(logits + each, each < COUNT, _NEVER).to(tl.float32)
    if SCORING == "sigmoid":
        scores = tl.sigmoid(scores)
    elif SCORING == "sqrtsoftplus":
        small = tl.exp(-tl.abs(scores))  # log(1 + small) by its series, where 1 + small would round
        tail = tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
        scores = tl.sqrt(tl.maximum(scores, 0.0) + tail)
    else:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    return tl.where(scores >= 0, scores, 0.0)  # padding may be NaN, and must still choose well


@triton.jit
def _store_choices(
    experts, shares, chosen, taken, scale,
    CHOICES: tl.constexpr, ALWAYS: tl.constexpr, NORMALIZE: tl.constexpr,
):  # fmt: skip
    if NORMALIZE:
        taken /= tl.sum(taken) + 1e-20
    places = tl.arange(0, chosen.shape[0])
    at, inside = tl.program_id(0) * (CHOICES + ALWAYS) + places, places < CHOICES + ALWAYS
    tl.store(experts + at, chosen, inside)
    tl.store(shares + at, tl.where(places < CHOICES, taken * scale, 1.0), inside)


@triton.jit
def _route(
    logits, bias, experts, shares, scale,
    COUNT: tl.constexpr, CHOICES: tl.constexpr, ALWAYS: tl.constexpr, SCORING: tl.constexpr,
    NORMALIZE: tl.constexpr, GROUPS: tl.constexpr, OPEN: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0)
    each = tl.arange(0, triton.next_power_of_2(COUNT))
    corrections = 0.0 if bias is None else tl.load(bias + each, each < COUNT)
    await_previous(PDL)
    scores = _score(logits + token * COUNT, each, COUNT, SCORING)
    merits = tl.where(each < COUNT, scores + corrections, _NEVER)
    if OPEN < GROUPS:
        groups = tl.arange(0, triton.next_power_of_2(GROUPS))
        belongs = groups[:, None] == (each // (COUNT // GROUPS))[None, :]
        grouped = tl.where(belongs, merits[None, :], _NEVER)
        worth, leader = tl.max(grouped, 1, return_indices=True)
        if SCORING == "sigmoid":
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
    _store_choices(experts, shares, chosen, taken, scale, CHOICES, ALWAYS, NORMALIZE)


@triton.jit
def _route_by_id(
    logits, ids, table, experts, shares, scale,
    COUNT: tl.constexpr, CHOICES: tl.constexpr, ALWAYS: tl.constexpr, SCORING: tl.constexpr,
    NORMALIZE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    await_previous(PDL)
    token = tl.program_id(0)
    each = tl.arange(0, triton.next_power_of_2(COUNT))
    scores = _score(logits + token * COUNT, each, COUNT, SCORING)
    places = tl.arange(0, triton.next_power_of_2(CHOICES + ALWAYS))
    listed = tl.load(table + tl.load(ids + token) * CHOICES + places, places < CHOICES, 0)
    chosen = tl.where(places < CHOICES, listed, COUNT - CHOICES + places)
    same = chosen[:, None] == chosen[None, :]
    repeated = tl.min(tl.where(same, places[None, :], CHOICES + ALWAYS), 1) < places
    taken = tl.sum(tl.where(chosen[:, None] == each[None, :], scores[None, :], 0.0), 1)
    taken = tl.where(repeated | (places >= CHOICES), 0.0, taken * tl.sum(same.to(tl.float32), 1))
    chosen = tl.where(repeated, -1, chosen)
    _store_choices(experts, shares, chosen, taken, scale, CHOICES, ALWAYS, NORMALIZE)


def route(logits: Tensor, bias: Tensor | None, rule: Routing, always: int) -> Choices:
    choices = _empty_choices(logits, rule.per_token + always)
    _route[(len(logits),)](
        logits, bias, *choices, rule.scale, rule.count, rule.per_token, always, rule.scoring,
        rule.normalize, rule.groups, rule.groups_per_token, num_warps=1, **dependent_launch(logits),
    )  # fmt: skip
    return choices


def route_by_id(logits: Tensor, ids: Tensor, table: Tensor, rule: Routing, always: int) -> Choices:
    choices = _empty_choices(logits, rule.per_token + always)
    _route_by_id[(len(logits),)](
        logits, ids, table, *choices, rule.scale, rule.count, rule.per_token, always, rule.scoring,
        rule.normalize, num_warps=1, **dependent_launch(logits),
    )  # fmt: skip
    return choices


def _empty_choices(logits: Tensor, per_token: int) -> Choices:
    kinds = torch.int32, torch.float32
    return Choices(*(logits.new_empty(len(logits), per_token, dtype=kind) for kind in kinds))
