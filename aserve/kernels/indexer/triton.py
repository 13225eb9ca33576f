"""One launch scores the entries, and another finds each token's best by bisection.

Both loop over as many entries as the token sees, so one CUDA graph serves any context length.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.dependent_launch import await_previous, dependent_launch
from aserve.kernels.hardware import multiprocessors
from aserve.kernels.vector_cache.reference import VectorCache
from aserve.kernels.vector_cache.triton import CacheArguments, locate, visible_entries

SCORES = 64 << 20  # held at once. A step with more is scored a few tokens at a time
_KEYS = 128
_RANKED = 1024  # scores at a time, at least

# Another kernel, which scores some of these tokens. It gives a line for each of them, and for each
# token of the step whether its line is filled.
Scorer = Callable[[slice], tuple[Tensor, Tensor]]


@triton.jit(do_not_specialize=["first"])
def _score_entries(
    queries, weights, keys, scores, scored, first, weight_stride, score_stride,
    HEADS: tl.constexpr, MOST: tl.constexpr, KEYS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    await_previous(PDL)
    token = first + tl.program_id(0).to(tl.int64)
    count = visible_entries(keys, token)
    if (count <= MOST) | (count <= tl.program_id(1) * KEYS):
        return
    if scored is not None:  # noqa: SIM102, since Triton decides this one as it compiles
        if tl.load(scored + token):
            return
    heads = tl.arange(0, max(triton.next_power_of_2(HEADS), 16))[None, :]
    columns = tl.arange(0, max(triton.next_power_of_2(keys.SIZE), 16))
    at = queries + (token * HEADS + heads) * keys.SIZE + columns[:, None]
    query = tl.load(at, (heads < HEADS) & (columns[:, None] < keys.SIZE), 0.0)
    weight = tl.load(weights + token * weight_stride + heads, heads < HEADS, 0.0).to(tl.float32)
    scores += tl.program_id(0).to(tl.int64) * score_stride
    for start in range(tl.program_id(1) * KEYS, count, tl.num_programs(1) * KEYS):
        entries = start + tl.arange(0, KEYS)
        real = entries < count
        lines = locate(keys, token, entries, real)[:, None] + columns[None, :]
        key = tl.load(lines, real[:, None] & (columns[None, :] < keys.SIZE), 0.0)
        matches = tl.dot(key.to(query.dtype), query, input_precision="ieee")
        tl.store(scores + entries, tl.sum(tl.maximum(matches, 0.0) * weight, 1), real)


@triton.jit
def _load_ranks(scores, entries, count):
    """Unsigned integers in the order of the scores, and 0 past the last."""
    score = tl.load(scores + entries, entries < count, 0.0)
    bits = tl.where(score == 0, 0.0, score).to(tl.int32, bitcast=True)  # -0 ranks as 0
    ranks = tl.where(entries < count, bits ^ (bits >> 31 | -(1 << 31)), 0)
    return ranks.to(tl.uint32, bitcast=True)


@triton.jit
def _bisect(held, scores, count, MOST: tl.constexpr):
    """The rank of the last entry to be chosen, and how many of that rank may be.

    The entries are those `held`, and the later ones up to `count`. Counting, a bit at a time from
    the highest, is several times faster than `tl.histogram`, and stops once just enough are left.
    """
    block: tl.constexpr = held.shape[0]
    cutoff, bit = tl.zeros((), tl.uint32), tl.full((), 1 << 31, tl.uint32)
    ties = tl.full((), MOST, tl.int32)
    while bit > 0:
        reaching = (held >= cutoff + bit).to(tl.int32)
        for start in tl.range(block, count, block, num_stages=1):
            ranks = _load_ranks(scores, start + tl.arange(0, block), count)
            reaching += (ranks >= cutoff + bit).to(tl.int32)
        reached = tl.sum(reaching)
        cutoff = tl.where(reached >= MOST, cutoff + bit, cutoff)
        ties = tl.where(reached < MOST, MOST - reached, tl.where(reached == MOST, MOST, ties))
        bit = tl.where(reached == MOST, 0, bit >> 1)
    return cutoff, ties


@triton.jit
def _shortlist(scores, listed, count, MOST: tl.constexpr, BLOCK: tl.constexpr):
    """List the entries that may be among the best, as far as BLOCK, and count them.

    Laid out in lines of BLOCK, the MOST-th best of the columns' peaks is no better than the cutoff.
    """
    within, peaks = tl.arange(0, BLOCK), tl.zeros((BLOCK,), tl.uint32)
    for start in tl.range(0, count, BLOCK, num_stages=1, loop_unroll_factor=4):
        peaks = tl.maximum(peaks, _load_ranks(scores, start + within, count))
    bound, found = _bisect(peaks, scores, 0, MOST)[0], 0
    for start in tl.range(0, count, BLOCK, num_stages=1):
        entries = start + within
        kept = (_load_ranks(scores, entries, count) >= bound) & (entries < count)
        places = found + tl.cumsum(kept.to(tl.int32)) - 1
        tl.store(listed + places, entries, kept & (places < BLOCK))
        found += tl.sum(kept.to(tl.int32))
    tl.debug_barrier()
    return found


@triton.jit
def _candidates(listed, places, end, count):
    """The entries at these places of the shortlist, if it is in use. Past its end, `count`."""
    shortlisted = tl.load(listed + places, (end < count) & (places < end), count)
    return tl.where(end < count, shortlisted, places)


@triton.jit(do_not_specialize=["first"])
def _select_entries(
    scores, keys, listed, chosen, first, score_stride,
    MOST: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    await_previous(PDL)
    token = first + tl.program_id(0).to(tl.int64)
    count, within = visible_entries(keys, token), tl.arange(0, BLOCK)
    chosen += token * MOST
    if count <= MOST:
        every = tl.arange(0, triton.next_power_of_2(MOST))
        tl.store(chosen + every, tl.where(every < count, every, -1), every < MOST)
        return
    scores += tl.program_id(0).to(tl.int64) * score_stride
    listed += tl.program_id(0).to(tl.int64) * BLOCK
    end = count
    if count > BLOCK:  # each bit of the bisection would read all scores again
        found = _shortlist(scores, listed, count, MOST, BLOCK)
        end = tl.where(found <= BLOCK, found, count)
    held = _load_ranks(scores, _candidates(listed, within, end, count), count)
    cutoff, ties = _bisect(held, scores, end, MOST)
    # All above the cutoff are chosen, and the first `ties` that equal it.
    better, equal = 0, 0
    for start in tl.range(0, end, BLOCK, num_stages=1):
        entries = _candidates(listed, start + within, end, count)
        ranks = _load_ranks(scores, entries, count)
        above, level = (entries < count) & (ranks > cutoff), (entries < count) & (ranks == cutoff)
        both = above.to(tl.int32) << 16 | level.to(tl.int32)  # one scan counts the two kinds
        running = tl.cumsum(both)
        tied = equal + (running & 0xFFFF)
        places = better + (running >> 16) + tl.minimum(tied, ties) - 1
        tl.store(chosen + places, entries, above | level & (tied <= ties))
        total = tl.sum(both)
        better, equal = better + (total >> 16), equal + (total & 0xFFFF)


def longest_context(keys: VectorCache) -> int:
    """In entries."""
    return keys.metadata.page_table.shape[1] * keys.pages.shape[1]


def choose_entries(
    queries: Tensor, weights: Tensor, keys: VectorCache, most: int, head_start: Scorer | None = None
) -> Tensor:
    (tokens, heads, _), arguments = queries.shape, CacheArguments.of(keys)
    longest = longest_context(keys)
    at_once = min(tokens, max(SCORES // longest, 1))
    chosen = queries.new_empty(tokens, most, dtype=torch.int32)
    block = max(triton.next_power_of_2(2 * most), _RANKED)  # a shortlist fills some 70% of it
    listed = chosen.new_empty(at_once, block)
    splits = min(triton.cdiv(4 * multiprocessors(queries.device), at_once), longest // _KEYS + 1)
    for first in range(0, tokens, at_once):
        count = min(at_once, tokens - first)
        if head_start is None:
            scores, scored = queries.new_empty(count, longest, dtype=torch.float32), None
        else:
            scores, scored = head_start(slice(first, first + count))
        _score_entries[(count, splits)](
            queries, weights, arguments, scores, scored, first, weights.stride(0), scores.stride(0),
            heads, most, _KEYS, num_stages=2, **dependent_launch(scores),
        )  # fmt: skip
        _select_entries[(count,)](
            scores, arguments, listed, chosen, first, scores.stride(0), most, block,
            num_warps=8 if block <= 2048 else 16, **dependent_launch(scores),
        )  # fmt: skip
        del scores  # so that the next tokens' can take their memory
    return chosen
