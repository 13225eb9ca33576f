"""One launch scores the entries, and another finds each token's best by radix selection.

Both loop over as many entries as the token sees, so one CUDA graph serves any context length.
"""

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
_RANKED = 4096  # scores at a time


@triton.jit(do_not_specialize=["first"])
def _score_entries(
    queries, weights, keys, scores, first, weight_stride, score_stride,
    HEADS: tl.constexpr, MOST: tl.constexpr, KEYS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    await_previous(PDL)
    token = first + tl.program_id(0).to(tl.int64)
    count = visible_entries(keys, token)
    if count <= MOST:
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
    """Unsigned integers in the order of the scores."""
    score = tl.load(scores + entries, entries < count, 0.0)
    bits = tl.where(score == 0, 0.0, score).to(tl.int32, bitcast=True)  # -0 ranks as 0
    return (bits ^ (bits >> 31 | -(1 << 31))).to(tl.uint32, bitcast=True)


@triton.jit(do_not_specialize=["first"])
def _select_entries(
    scores, keys, chosen, first, score_stride,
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
    # Find the rank of the last entry to be chosen, a byte at a time from the highest.
    cutoff, ties = tl.zeros((), tl.uint32), tl.full((), MOST, tl.int32)
    for shift in tl.static_range(24, -1, -8):
        counts = tl.zeros((256,), tl.int32)
        for start in range(0, count, BLOCK):
            ranks = _load_ranks(scores, start + within, count) >> shift
            open = (start + within < count) & (ranks >> 8 == cutoff)
            counts += tl.histogram((ranks & 255).to(tl.int32), 256, open)
        reached = tl.cumsum(counts, reverse=True) >= ties
        ties -= tl.sum(tl.where(reached, 0, counts))
        cutoff = cutoff << 8 | (tl.sum(reached.to(tl.int32)) - 1).to(tl.uint32)
    # All above the cutoff are chosen, and the first `ties` that equal it.
    better, equal = 0, 0
    for start in range(0, count, BLOCK):
        entries = start + within
        ranks = _load_ranks(scores, entries, count)
        above, level = (entries < count) & (ranks > cutoff), (entries < count) & (ranks == cutoff)
        both = above.to(tl.int32) << 16 | level.to(tl.int32)  # one scan counts the two kinds
        running = tl.cumsum(both)
        tied = equal + (running & 0xFFFF)
        places = better + (running >> 16) + tl.minimum(tied, ties) - 1
        tl.store(chosen + places, entries, above | level & (tied <= ties))
        total = tl.sum(both)
        better, equal = better + (total >> 16), equal + (total & 0xFFFF)


def choose_entries(queries: Tensor, weights: Tensor, keys: VectorCache, most: int) -> Tensor:
    (tokens, heads, _), arguments = queries.shape, CacheArguments.of(keys)
    longest = keys.metadata.page_table.shape[1] * keys.pages.shape[1]
    at_once = min(tokens, max(SCORES // longest, 1))
    scores = queries.new_empty(at_once, longest, dtype=torch.float32)
    chosen = queries.new_empty(tokens, most, dtype=torch.int32)
    splits = min(triton.cdiv(4 * multiprocessors(queries.device), at_once), longest // _KEYS + 1)
    for first in range(0, tokens, at_once):
        count = min(at_once, tokens - first)
        _score_entries[(count, splits)](
            queries, weights, arguments, scores, first, weights.stride(0), longest, heads, most,
            _KEYS, num_stages=2, **dependent_launch(scores),
        )  # fmt: skip
        _select_entries[(count,)](
            scores, arguments, chosen, first, longest, most, _RANKED, num_warps=16,
            **dependent_launch(scores),
        )  # fmt: skip
    return chosen
