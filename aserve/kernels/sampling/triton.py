"""Sampling with no sort and no host sync. A row without flags is read once."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.constants import INTERPRETED
from aserve.kernels.dependent_launch import await_previous, dependent_launch
from aserve.kernels.sampling import reference as sampling
from aserve.kernels.sampling.reference import SamplingState

_BLOCK = 4096
_SWEEP = 8192  # the block of a program that reads a whole row
_REGISTERS = 64  # so that four programs of `_adjust` fit on a multiprocessor
_REACH = tl.constexpr(40.0)  # no noise lifts a score that is this far below the best
_LN_2 = tl.constexpr(math.log(2))
_NOTHING = tl.constexpr(float("-inf"))


@triton.jit
def _real(settings, column: tl.constexpr):
    return tl.load(settings + column).to(tl.float32, bitcast=True)


@triton.jit
def _logits(source, index, ids, WIDTH: tl.constexpr):
    logits, columns, stored = source
    if columns is None:
        raw = tl.load(logits + index * WIDTH + ids, ids < WIDTH, _NOTHING)
    else:
        at = tl.load(columns + ids, ids < WIDTH, -1)
        raw = tl.load(logits + index * stored + at, at >= 0, _NOTHING)
    return raw.to(tl.float32)


@triton.jit
def _adjust(
    logits, scores, rows, positions, settings, tokens, history, bias, allowed, stride,
    WIDTH: tl.constexpr, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    await_previous(PDL)
    index = tl.program_id(0).to(tl.int64)
    row = tl.load(rows + index).to(tl.int64)
    settings += row * stride
    flags = tl.load(settings + sampling.FLAGS)
    if flags == 0:
        return
    ids = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = ids < VOCABULARY
    score = _logits(logits, index, ids, WIDTH)
    if flags & sampling.BIASED:
        score += tl.load(bias + row * VOCABULARY + ids, inside)
    if flags & sampling.TRACKED:
        position = tl.load(positions + index)
        past = tl.load(history + row * VOCABULARY + ids, inside, 0)
        for draft in range(tl.load(settings + sampling.COUNTED), position):
            token = tl.load(tokens + row * stride + draft) - tl.program_id(1) * BLOCK
            past += tl.where(tl.arange(0, BLOCK) == token, sampling.REPLIED, 0)
        replied = past // sampling.REPLIED
        repetition = _real(settings, sampling.REPETITION)
        lowered = tl.where(score > 0, score / repetition, score * repetition)
        score = tl.where((replied > 0) | (past & sampling.PROMPTED != 0), lowered, score)
        score -= replied * _real(settings, sampling.FREQUENCY)
        score -= tl.where(replied > 0, _real(settings, sampling.PRESENCE), 0.0)
        score = tl.clamp(score, -sampling.LARGEST_SCORE, sampling.LARGEST_SCORE)
        early = position < tl.load(settings + sampling.STOPS_FROM)
        score = tl.where(early & (past & sampling.STOPS != 0), _NOTHING, score)
    if flags & sampling.MASKED:
        words = tl.load(allowed + index * tl.cdiv(VOCABULARY, 32) + ids // 32, inside)
        score = tl.where((words >> (ids % 32)) & 1 != 0, score, _NOTHING)
    temperature = _real(settings, sampling.TEMPERATURE)
    score /= tl.where(temperature > 0, temperature, 1.0)
    tl.store(scores + index * WIDTH + ids, score, inside)


@triton.jit
def _weigh(scores, pivot, peak, slope, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr):
    """The weight of the scores from `pivot` up, and the scores next to it on either side.

    A score weighs exp(slope * (score - peak)): slope 1 gives mass, and slope 0 counts.
    """
    weight = tl.zeros((BLOCK,), tl.float32)
    above = tl.full((BLOCK,), -_NOTHING, tl.float32)
    below = tl.full((BLOCK,), _NOTHING, tl.float32)
    for start in range(0, VOCABULARY, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        score = tl.load(scores + ids, ids < VOCABULARY, _NOTHING)
        kept = score >= pivot
        weight += tl.where(kept, tl.exp(slope * (score - peak)), 0.0)
        above = tl.minimum(above, tl.where(kept, score, -_NOTHING))
        below = tl.maximum(below, tl.where(kept, _NOTHING, score))
    return tl.sum(weight), tl.min(above), tl.max(below)


@triton.jit
def _bisect(scores, low, peak, slope, target, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr):
    """The highest cutoff from `low` up that keeps a weight of `target`, or else `low`."""
    high = peak
    # Each end snaps to a real score, so a few passes do, and every pass drops a score.
    while low < high:
        middle = 0.5 * (low + high)
        pivot = tl.where(middle > low, middle, high)
        weight, above, below = _weigh(scores, pivot, peak, slope, VOCABULARY, BLOCK)
        low = tl.where(weight >= target, above, low)
        high = tl.where(weight >= target, high, below)
    return low


@triton.jit
def _cutoff(
    scores, cutoffs, rows, settings, stride,
    WIDTH: tl.constexpr, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    await_previous(PDL)
    index = tl.program_id(0).to(tl.int64)
    settings += tl.load(rows + index).to(tl.int64) * stride
    cutoff = tl.full((), _NOTHING, tl.float32)
    if tl.load(settings + sampling.FLAGS) & sampling.FILTERED:
        scores += index * WIDTH
        _, _, peak = _weigh(scores, -cutoff, 0.0, 0.0, VOCABULARY, BLOCK)
        cutoff = peak - _REACH
        top_k, top_p = tl.load(settings + sampling.TOP_K), _real(settings, sampling.TOP_P)
        if top_k > 0:
            cutoff = _bisect(scores, cutoff, peak, 0.0, top_k - 0.5, VOCABULARY, BLOCK)
        if top_p < 1:
            mass, _, _ = _weigh(scores, cutoff, peak, 1.0, VOCABULARY, BLOCK)
            cutoff = _bisect(scores, cutoff, peak, 1.0, top_p * mass, VOCABULARY, BLOCK)
        cutoff = tl.maximum(cutoff, peak + tl.log(_real(settings, sampling.MIN_P)))
    tl.store(cutoffs + index, cutoff)


@triton.jit
def _mix(word, key):
    word *= tl.full((), sampling.MIX_C, tl.uint32)
    word = (word ^ (word >> 16) ^ key) * tl.full((), sampling.MIX_A, tl.uint32)
    word = (word ^ (word >> 13)) * tl.full((), sampling.MIX_B, tl.uint32)
    return word ^ (word >> 16)


@triton.jit
def _log(x):
    """The hardware's logarithm, which leaves the noise within 2e-5 of the reference's.

    Every token of every row takes two, and `tl.log` is a polynomial of some twenty instructions.
    """
    if INTERPRETED:
        return tl.log(x)
    else:
        approximate: tl.constexpr = "lg2.approx.ftz.f32 $0, $1;"
        return _LN_2 * tl.inline_asm_elementwise(approximate, "=f,f", [x], tl.float32, True, 1)


@triton.jit
def _gumbel(settings, position, ids):
    low = tl.load(settings + sampling.SEED_LOW).to(tl.uint32, bitcast=True)
    high = tl.load(settings + sampling.SEED_HIGH).to(tl.uint32, bitcast=True)
    place = position.to(tl.uint32)
    first = _mix(_mix(low + tl.full((), sampling.MIX_A, tl.uint32), high), place)
    second = _mix(_mix(high + tl.full((), sampling.MIX_B, tl.uint32), place), low)
    fraction = (_mix(ids.to(tl.uint32) + first, second).to(tl.float32) + 0.5) * 2.0**-32
    fraction = tl.minimum(fraction, 1 - 2.0**-24)
    series = fraction * (1 + fraction * (0.5 + fraction / 3))  # -log(1 - x), where 1 - x rounds
    return -_log(tl.where(fraction < 0.01, series, -_log(1 - fraction)))


@triton.jit
def _draw(
    logits, scores, cutoffs, rows, positions, settings, leaders, stride,
    WIDTH: tl.constexpr, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Each block's winner, and its share of the raw softmax's denominator."""
    await_previous(PDL)
    index = tl.program_id(0).to(tl.int64)
    settings += tl.load(rows + index).to(tl.int64) * stride
    ids = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    raw = _logits(logits, index, ids, WIDTH)
    temperature = _real(settings, sampling.TEMPERATURE)
    if tl.load(settings + sampling.FLAGS) == 0:
        score = raw / tl.where(temperature > 0, temperature, 1.0)
    else:
        score = tl.load(scores + index * WIDTH + ids, ids < VOCABULARY)
        score = tl.where(score >= tl.load(cutoffs + index), score, _NOTHING)
    if temperature > 0:
        score += _gumbel(settings, tl.load(positions + index), ids)
    score = tl.where(ids < VOCABULARY, score, _NOTHING)
    best = tl.max(score)
    winner = tl.min(tl.where(score == best, tl.arange(0, BLOCK), BLOCK - 1))
    peak = tl.maximum(tl.max(raw), -sampling.LARGEST_SCORE)
    leaders += (index * tl.num_programs(1) + tl.program_id(1)) * 4
    tl.store(leaders, best)
    tl.store(leaders + 1, (tl.program_id(1) * BLOCK + winner).to(tl.float32))
    tl.store(leaders + 2, peak)
    tl.store(leaders + 3, tl.sum(tl.exp2((raw - peak) * (1 / _LN_2))))


@triton.jit
def _pick(
    logits, leaders, rows, positions, tokens, picks, logprobs_at, stride,
    WIDTH: tl.constexpr, VOCABULARY: tl.constexpr, BLOCKS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    await_previous(PDL)
    index = tl.program_id(0).to(tl.int64)
    row = tl.load(rows + index).to(tl.int64)
    blocks = tl.arange(0, triton.next_power_of_2(BLOCKS))
    inside = blocks < BLOCKS
    leaders += index * BLOCKS * 4
    best, block = tl.max(tl.load(leaders + blocks * 4, inside, _NOTHING), 0, return_indices=True)
    # Logits that are not numbers can make any lane win, and the id must still be a safe index.
    token = tl.load(leaders + tl.minimum(block, BLOCKS - 1) * 4 + 1).to(tl.int32)
    token = tl.minimum(token, VOCABULARY - 1)
    peaks = tl.load(leaders + blocks * 4 + 2, inside, _NOTHING)
    peak = tl.max(peaks)
    total = tl.sum(tl.load(leaders + blocks * 4 + 3, inside, 0.0) * tl.exp(peaks - peak))
    logprob = _logits(logits, index, token, WIDTH) - peak - tl.log(total)
    logprob = tl.where(best > _NOTHING, logprob, float("nan"))
    tl.store(tokens + row * stride + tl.load(positions + index), token)
    tl.store(picks + index, token)
    tl.store(picks + logprobs_at + index, logprob.to(tl.int32, bitcast=True))


def sample(
    logits: Tensor,
    rows: Tensor,
    positions: Tensor,
    state: SamplingState,
    picks: Tensor,
    columns: Tensor | None = None,
) -> None:
    count, width = len(logits), logits.shape[1] if columns is None else len(columns)
    source = logits, columns, logits.shape[1]
    sizes = (state.settings.stride(0), width, state.vocabulary)
    blocks = triton.cdiv(width, _BLOCK)
    scores = logits.new_empty(count, width, dtype=torch.float32)
    cutoffs, leaders = scores.new_empty(count), scores.new_empty(count, blocks, 4)
    chosen, early = (rows, positions, state.settings), dependent_launch(logits)
    _adjust[(count, blocks)](
        source, scores, *chosen, state.tokens, state.history, state.bias, state.allowed, *sizes,
        _BLOCK, num_warps=8, maxnreg=_REGISTERS, **early,
    )  # fmt: skip
    _cutoff[(count,)](scores, cutoffs, rows, state.settings, *sizes, _SWEEP, num_warps=32, **early)
    _draw[(count, blocks)](
        source, scores, cutoffs, *chosen, leaders, *sizes, _BLOCK, num_warps=8, **early
    )
    _pick[(count,)](
        source, leaders, rows, positions, state.tokens, picks, picks.stride(0), *sizes, blocks,
        num_warps=1, **early,
    )  # fmt: skip
