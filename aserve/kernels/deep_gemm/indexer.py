"""The indexer's scores for prefills, in FP8, by DeepGEMM's `fp8_mqa_logits`.

It reads keys from one flat buffer, so each prefill's context is first copied there. The buffer
holds the longest context, which gives it a fixed size in a graph. Decodes, and prefills that it has
no room for, are left to the Triton kernel.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from aserve.kernels.gemm.reference import FP8
from aserve.kernels.hardware import multiprocessors
from aserve.kernels.indexer.triton import Scorer, longest_context
from aserve.kernels.norm import reference as norm
from aserve.kernels.vector_cache.reference import VectorCache
from aserve.kernels.vector_cache.triton import CacheArguments, locate

SHORTEST = 32  # tokens of a piece that repay the copy of its context
_KEYS = 64  # copied at a time


@triton.jit(do_not_specialize=["tokens"])
def _place_contexts(
    keys, starts, ends, scored, copied, tokens, room,
    MOST: tl.constexpr, SHORTEST: tl.constexpr, TOKENS: tl.constexpr,
):  # fmt: skip
    """Each token's span in the buffer, and a list of the last token of each copied piece.

    The span of a token that is left out is empty, and lies where the next context begins, because
    DeepGEMM reads all keys between the spans of neighbouring tokens.
    """
    each = tl.arange(0, TOKENS)
    real = each < tokens
    rows = keys.rows + each * keys.ROW_STRIDE
    row = tl.load(rows, real, -1)
    opens = row != tl.load(rows - keys.ROW_STRIDE, real & (each > 0), -2)
    closes = row != tl.load(rows + keys.ROW_STRIDE, each + 1 < tokens, -2)
    first = tl.associative_scan(tl.where(opens, each, 0), 0, _later)
    last = -tl.associative_scan(tl.where(closes, -each, -TOKENS), 0, _later, reverse=True)
    context = (tl.load(keys.positions + last, real, 0) + 1) // keys.RATIO
    wanted = real & (last + 1 - first >= SHORTEST) & (context > MOST)
    size = tl.where(wanted & closes, context, 0)
    start = tl.cumsum(size) - size
    taken = wanted & (start + context <= room)
    visible = (tl.load(keys.positions + each, real, 0) + 1) // keys.RATIO
    start = tl.minimum(start, room)
    tl.store(starts + each, start, real)
    tl.store(ends + each, start + tl.where(taken, visible, 0), real)
    tl.store(scored + each, taken, real)
    listed = (taken & closes).to(tl.int32)
    tl.store(copied + tl.cumsum(listed), each, listed > 0)
    tl.store(copied, tl.sum(listed))


@triton.jit
def _later(one, other):
    return tl.maximum(one, other)


@triton.jit
def _to_fp8(vectors):
    wide = vectors.to(tl.float32)
    step = tl.maximum(tl.max(tl.abs(wide), 1), norm.SMALLEST_PEAK) * (1 / norm.FP8_MAX)
    return wide / step[:, None], step


@triton.jit
def _copy_contexts(keys, starts, ends, copied, flat, scales, KEYS: tl.constexpr):
    columns = tl.arange(0, keys.SIZE)[None, :]
    for piece in range(tl.load(copied)):
        token = tl.load(copied + 1 + piece)
        start = tl.load(starts + token)
        count = tl.load(ends + token) - start
        for first in range(tl.program_id(0) * KEYS, count, tl.num_programs(0) * KEYS):
            entries = first + tl.arange(0, KEYS)
            real = entries < count
            lines = locate(keys, token, entries, real)[:, None]
            narrow, step = _to_fp8(tl.load(lines + columns, real[:, None], 0.0))
            tl.store(flat + (start + entries)[:, None] * keys.SIZE + columns, narrow, real[:, None])
            tl.store(scales + start + entries, step, real)


@triton.jit
def _quantize_queries(
    queries, weights, scored, narrow_queries, scaled_weights, weight_stride,
    HEADS: tl.constexpr, SIZE: tl.constexpr,
):  # fmt: skip
    """A head's scale is positive, so it passes through the ReLU into the head's weight."""
    token, heads = tl.program_id(0).to(tl.int64), tl.arange(0, HEADS)
    if tl.load(scored + token):
        at = (token * HEADS + heads[:, None]) * SIZE + tl.arange(0, SIZE)[None, :]
        narrow, step = _to_fp8(tl.load(queries + at))
        tl.store(narrow_queries + at, narrow)
        weight = tl.load(weights + token * weight_stride + heads).to(tl.float32)
        tl.store(scaled_weights + token * HEADS + heads, weight * step)


def fits(queries: Tensor) -> bool:
    _, heads, size = queries.shape
    return heads in (32, 64) and size == 128


def prepare(library: Any, queries: Tensor, weights: Tensor, keys: VectorCache, most: int) -> Scorer:
    (tokens, heads, size), arguments = queries.shape, CacheArguments.of(keys)
    room = longest_context(keys)
    starts, ends, copied = (queries.new_empty(tokens + 1, dtype=torch.int32) for _ in range(3))
    scored = queries.new_empty(tokens, dtype=torch.bool)
    _place_contexts[(1,)](
        arguments, starts, ends, scored, copied, tokens, room, most, SHORTEST,
        triton.next_power_of_2(tokens), num_warps=16,
    )  # fmt: skip
    flat = queries.new_empty(room, size, dtype=FP8), queries.new_empty(room, dtype=torch.float32)
    _copy_contexts[(2 * multiprocessors(queries.device),)](
        arguments, starts, ends, copied, *flat, _KEYS
    )
    narrow, scaled = torch.empty_like(queries, dtype=FP8), flat[1].new_empty(tokens, heads)
    _quantize_queries[(tokens,)](
        queries, weights, scored, narrow, scaled, weights.stride(0), heads, size
    )

    def score(part: slice) -> tuple[Tensor, Tensor]:
        scores = library.fp8_mqa_logits(
            narrow[part], flat, scaled[part], starts[part], ends[part], max_seqlen_k=room
        )
        return from_dlpack(scores), scored

    return score
