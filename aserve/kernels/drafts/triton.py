"""Acceptance and the n-gram search take a program for each sample. Only a piece's first works."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from aserve.core import capacity
from aserve.kernels.dependent_launch import await_previous, dependent_launch
from aserve.kernels.drafts import reference
from aserve.kernels.drafts.reference import RoundLayout, Samples
from aserve.kernels.norm.triton import store_normed
from aserve.kernels.sampling import reference as sampling
from aserve.kernels.sampling.reference import SamplingState
from aserve.kernels.step_layout.reference import RowTables

_SEARCH_BLOCK = 4096
_BIASED = 64  # logits of a request, by one program
_KEPT = 32 << 20  # bytes of the Markov head's weights that stay in the L2 cache between drafts


@triton.jit
def _accept_drafts(
    samples, ids, picks, lengths, settings, history, pick_stride, row_stride,
    VOCABULARY: tl.constexpr,
):  # fmt: skip
    tokens, rows, positions, counts = samples
    first = tl.program_id(0)
    drafts = tl.load(counts + first)
    if drafts < 0:
        return
    each = tl.arange(0, capacity.LONGEST_DRAFT + 1)
    row, position = tl.load(rows + first).to(tl.int64), tl.load(positions + first)
    settings += row * row_stride
    tracked = tl.load(settings + sampling.FLAGS) & sampling.TRACKED != 0
    sampled = tl.load(picks + first + each, each <= drafts, 0)
    logprobs = tl.load(picks + pick_stride + first + each, each <= drafts, 0)
    logprobs = logprobs.to(tl.float32, bitcast=True)
    drafted = tl.load(ids + tl.load(tokens + first) + each + 1, each < drafts, -1)
    ends = tl.where(sampled == drafted, drafts, each) + 1
    yielded = tl.min(tl.where(logprobs != logprobs, each, ends))
    tl.store(picks + 2 * pick_stride + first, tl.maximum(yielded - 1, 0))
    tl.store(lengths + row * row_stride, position + yielded - 1)
    if tracked:
        tl.store(settings + sampling.COUNTED, position + yielded)
        history += row * VOCABULARY
        tl.atomic_add(history + sampled, sampling.REPLIED, each < yielded, sem="relaxed")


@triton.jit(do_not_specialize=["width"])
def _propose_ngrams(
    samples, accepted, lengths, tokens, state, out, row_stride, width, BLOCK: tl.constexpr
):
    _, rows, _, counts = samples
    first = tl.program_id(0)
    drafts = tl.load(counts + first)
    if drafts < 0:
        return
    row = tl.load(rows + first).to(tl.int64)
    tokens += row * row_stride
    state += row * reference.NGRAM_STATE
    known = tl.load(lengths + row * row_stride) + 1
    extra = tl.load(state + reference.EXTRA_MATCH)
    last_accepted = tl.load(state + reference.LAST_ACCEPTED)
    if (drafts > 0) & (tl.load(state + reference.LAST_PROPOSED) > 0):
        last_accepted = tl.load(accepted + first)
        extra = tl.where(last_accepted > 1, 0, extra + 2)
    found = tl.zeros((BLOCK,), tl.int32)
    for start in range(reference.NGRAM, known, BLOCK):
        after = start + tl.arange(0, BLOCK)
        same = after < known
        for back in tl.static_range(1, reference.NGRAM + 1):
            same &= tl.load(tokens + after - back, after < known) == tl.load(tokens + known - back)
        found = tl.where(same, after, found)
    source = tl.max(found)
    backs = tl.arange(0, reference.LONGEST_MATCH)
    earlier = tl.load(tokens + source - 1 - backs, backs < source, -1)
    differs = earlier != tl.load(tokens + known - 1 - backs, backs < source, 0)
    matched = tl.min(tl.where(differs, backs, reference.LONGEST_MATCH))
    ahead = tl.arange(0, capacity.LONGEST_DRAFT + 1)
    wanted = (ahead < capacity.LONGEST_DRAFT) & (source > 0)
    proposal = tl.load(tokens + source + ahead % (known - source), wanted)
    out += first * (capacity.LONGEST_DRAFT + 1)
    tl.store(out + 1 + ahead, proposal, wanted)
    tl.store(tokens + known + ahead, proposal, wanted & (known + ahead < width))
    count = tl.minimum(2 * matched - reference.NGRAM + last_accepted, capacity.LONGEST_DRAFT)
    count = tl.where(matched >= reference.NGRAM + extra, count, 0)
    tl.store(out, count)
    tl.debug_barrier()  # every warp has read the state
    tl.store(state + reference.EXTRA_MATCH, extra)
    tl.store(state + reference.LAST_ACCEPTED, last_accepted)
    tl.store(state + reference.LAST_PROPOSED, count)


@triton.jit(do_not_specialize=["spare", "reach", "offset_stride", "request_stride", "room"])
def _begin_round(
    requests, accepted, lengths, states, out, row_stride, spare, reach, offset_stride,
    request_stride, room, WIDTH: tl.constexpr, OFFSETS: tl.constexpr,
):  # fmt: skip
    """`room` is the number of requests for which `samples` and `lasts` have room."""
    chosen, tokens, samples, lasts = out
    index = tl.program_id(0)
    requests += 3 * index
    row, limit, sample = tl.load(requests), tl.load(requests + 1), tl.load(requests + 2)
    sample += tl.load(accepted + sample, limit > 0, 0)
    length = tl.load(lengths + row.to(tl.int64) * row_stride)
    columns = tl.arange(0, triton.next_power_of_2(WIDTH))
    state = tl.load(states + sample * WIDTH + columns, columns < WIDTH)
    tl.store(chosen + index * WIDTH + columns, state, columns < WIDTH)
    offsets = tl.arange(0, OFFSETS)
    real, fits, next_fits = offsets < reach, length + offsets < limit, length + offsets + 1 < limit
    tokens += offsets * offset_stride + index * request_stride
    tl.store(tokens, tl.where(fits, row, spare), real)
    tl.store(tokens + 1, tl.where(fits, offsets, 0), real)
    samples += offsets * room + index
    tl.store(samples, tl.where(next_fits, row, spare), real)
    tl.store(samples + reach * room, tl.where(next_fits, length + offsets + 1, 0), real)
    lasts += index * reach + offsets
    tl.store(lasts, tl.where(length < limit, row, spare), real)
    last = tl.where(length < limit, tl.minimum(length + reach, limit) - 1, 0)
    tl.store(lasts + reach * room, last, real)


@triton.jit
def _join_norms(
    left, right, left_gain, right_gain, eps, out, WIDTH: tl.constexpr, PDL: tl.constexpr
):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, triton.next_power_of_2(WIDTH))
    inside, at = columns < WIDTH, token * WIDTH + columns
    gains = tl.load(left_gain + columns, inside, 0.0), tl.load(right_gain + columns, inside, 0.0)
    await_previous(PDL)
    halves = tl.load(left + at, inside, 0.0), tl.load(right + at, inside, 0.0)
    for side in tl.static_range(2):
        store_normed(halves[side], gains[side], eps, 2 * token + side, out, None, None, WIDTH)


@triton.jit(do_not_specialize=["count", "kept"], do_not_specialize_on_alignment=["logits"])
def _add_markov_bias(
    logits, ids, table, weight, out, count, kept,
    VOCABULARY: tl.constexpr, RANK: tl.constexpr, LINES: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """It fetches its weights while the previous draft is still being sampled."""
    tokens = tl.program_id(0) * LINES + tl.arange(0, LINES)[:, None]
    ranks = tl.arange(0, max(triton.next_power_of_2(RANK), 16))
    inside = tokens < VOCABULARY
    weight, held = weight + tokens * RANK + ranks[None, :], inside & (ranks[None, :] < RANK)
    if tl.program_id(0) >= tl.num_programs(0) - kept:
        tile = tl.load(weight, held, 0.0)
    else:
        tile = tl.load(weight, held, 0.0, eviction_policy="evict_first")
    await_previous(PDL)
    for first in tl.range(0, count, 16, num_stages=1):
        requests = first + tl.arange(0, 16)[None, :]
        real = requests < count
        lines = table + tl.load(ids + requests, real, 0) * RANK + ranks[:, None]
        at = requests * VOCABULARY + tokens
        before = tl.load(logits + at, inside & real, 0.0).to(tl.float32)
        embedded = tl.load(lines, real & (ranks[:, None] < RANK), 0.0)
        tl.store(out + at, tl.dot(tile, embedded, before, input_precision="ieee"), inside & real)


def begin_round(
    requests: Tensor, accepted: Tensor, lengths: Tensor, states: Tensor, out: RoundLayout
) -> None:
    reach = len(out.tokens)
    _begin_round[(len(requests),)](
        requests, accepted, lengths, states, tuple(out), lengths.stride(0), len(lengths) - 1, reach,
        *out.tokens.stride()[:2], out.samples.shape[2], states.shape[1],
        max(triton.next_power_of_2(reach), 32),
    )  # fmt: skip


def join_norms(
    left: Tensor, right: Tensor, left_gain: Tensor, right_gain: Tensor, eps: float
) -> Tensor:
    tokens, width = left.shape
    out = left.new_empty(tokens, 2 * width)
    _join_norms[(tokens,)](
        left, right, left_gain, right_gain, eps, out, width, num_warps=4 if width <= 2048 else 8,
        **dependent_launch(out),
    )  # fmt: skip
    return out


def add_markov_bias(logits: Tensor, ids: Tensor, table: Tensor, weight: Tensor) -> Tensor:
    out, kept = torch.empty_like(logits), _KEPT // weight[:_BIASED].nbytes
    _add_markov_bias[(triton.cdiv(len(weight), _BIASED),)](
        logits,
        ids,
        table,
        weight,
        out,
        len(ids),
        kept,
        *weight.shape,
        _BIASED,
        **dependent_launch(out),
    )
    return out


def accept_drafts(
    samples: Samples, ids: Tensor, picks: Tensor, tables: RowTables, state: SamplingState
) -> None:
    _accept_drafts[(len(samples.rows),)](
        tuple(samples), ids, picks, tables.lengths, state.settings, state.history, picks.stride(0),
        tables.lengths.stride(0), state.vocabulary, num_warps=1,
    )  # fmt: skip


def propose_ngrams(
    samples: Samples, accepted: Tensor, tables: RowTables, state: Tensor, out: Tensor
) -> None:
    _propose_ngrams[(len(samples.rows),)](
        tuple(samples), accepted, tables.lengths, tables.tokens, state, out,
        tables.tokens.stride(0), tables.tokens.shape[1], _SEARCH_BLOCK, num_warps=8,
    )  # fmt: skip
