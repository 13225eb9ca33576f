"""Acceptance and the n-gram search take a program for each sample. Only a piece's first works."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from aserve.core import capacity
from aserve.kernels.dependent_launch import await_previous, dependent_launch
from aserve.kernels.drafts import reference
from aserve.kernels.drafts.reference import Samples
from aserve.kernels.step_layout.reference import RowTables

_SEARCH_BLOCK = 4096
_BIASED = 64  # logits of a request, by one program


@triton.jit
def _accept_drafts(samples, ids, picks, lengths, pick_stride, row_stride):
    tokens, rows, positions, counts = samples
    first = tl.program_id(0)
    drafts = tl.load(counts + first)
    if drafts < 0:
        return
    each = tl.arange(0, capacity.LONGEST_DRAFT + 1)
    sampled = tl.load(picks + first + each, each < drafts, 0)
    drafted = tl.load(ids + tl.load(tokens + first) + each + 1, each < drafts, -1)
    accepted = tl.min(tl.where(sampled == drafted, drafts, each))
    logprob = tl.load(picks + pick_stride + first + accepted).to(tl.float32, bitcast=True)
    tl.store(picks + 2 * pick_stride + first, accepted)
    length = tl.load(positions + first) + accepted - (logprob != logprob).to(tl.int32)
    tl.store(lengths + tl.load(rows + first).to(tl.int64) * row_stride, length)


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


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["logits"])
def _add_markov_bias(
    logits, ids, table, weight, out, count,
    VOCABULARY: tl.constexpr, RANK: tl.constexpr, LINES: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """It fetches its weights while the previous draft is still being sampled."""
    tokens = tl.program_id(0) * LINES + tl.arange(0, LINES)[:, None]
    ranks = tl.arange(0, max(triton.next_power_of_2(RANK), 16))
    inside = tokens < VOCABULARY
    tile = tl.load(weight + tokens * RANK + ranks[None, :], inside & (ranks[None, :] < RANK), 0.0)
    await_previous(PDL)
    for first in tl.range(0, count, 16, num_stages=1):
        requests = first + tl.arange(0, 16)[None, :]
        real = requests < count
        lines = table + tl.load(ids + requests, real, 0) * RANK + ranks[:, None]
        at = requests * VOCABULARY + tokens
        before = tl.load(logits + at, inside & real, 0.0).to(tl.float32)
        embedded = tl.load(lines, real & (ranks[:, None] < RANK), 0.0)
        tl.store(out + at, tl.dot(tile, embedded, before, input_precision="ieee"), inside & real)


def add_markov_bias(logits: Tensor, ids: Tensor, table: Tensor, weight: Tensor) -> Tensor:
    out = torch.empty_like(logits)
    _add_markov_bias[(triton.cdiv(len(weight), _BIASED),)](
        logits, ids, table, weight, out, len(ids), *weight.shape, _BIASED, **dependent_launch(out)
    )
    return out


def accept_drafts(samples: Samples, ids: Tensor, picks: Tensor, tables: RowTables) -> None:
    _accept_drafts[(len(samples.rows),)](
        tuple(samples), ids, picks, tables.lengths, picks.stride(0), tables.lengths.stride(0),
        num_warps=1,
    )  # fmt: skip


def propose_ngrams(
    samples: Samples, accepted: Tensor, tables: RowTables, state: Tensor, out: Tensor
) -> None:
    _propose_ngrams[(len(samples.rows),)](
        tuple(samples), accepted, tables.lengths, tables.tokens, state, out,
        tables.tokens.stride(0), tables.tokens.shape[1], _SEARCH_BLOCK, num_warps=8,
    )  # fmt: skip
