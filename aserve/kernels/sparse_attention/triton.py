"""A program takes a block of one token's heads, and gathers that token's entries.

Prefills and decodes are alike, since each token has entries of its own. A step of few tokens also
splits the entries among programs, and a second launch merges the splits.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.attention.softmax import start_softmax
from aserve.kernels.constants import LOG2_E
from aserve.kernels.dependent_launch import await_previous, dependent_launch
from aserve.kernels.hardware import fits_large_tiles, fitted, multiprocessors
from aserve.kernels.sparse_attention.reference import Context, Heads
from aserve.kernels.vector_cache.reference import Transform
from aserve.kernels.vector_cache.triton import (
    CacheArguments,
    TransformArguments,
    locate,
    transform_heads,
    transformed,
    visible_entries,
)

_MOST_SPLITS = 32


class _Tuning(NamedTuple):
    heads: int
    keys: int
    warps: int
    stages: int


FEW_TOKENS = _Tuning(16, 32, 4, 2)
MANY_TOKENS = _Tuning(64, 32, 8, 2)  # each gathered entry serves more heads
FLOAT32 = _Tuning(16, 16, 8, 1)  # which would outgrow shared memory


class _ContextArguments(NamedTuple):
    cache: CacheArguments
    chosen: Tensor
    CHOSEN: Any  # if not, `chosen` is unused, and a token takes its latest entries
    MOST: Any  # entries of a token, or 0 for no limit


@triton.jit
def _absorb(
    out, peak, total, query, rest, context, token, split, scale,
    VALUES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """`query` meets the numbers that are values too, and `rest` those that are only a key's."""
    visible = visible_entries(context.cache, token)
    count = tl.minimum(visible, context.MOST) if context.MOST > 0 else visible
    columns = tl.arange(0, query.shape[1])[None, :]
    for start in range(split * KEYS, count, tl.num_programs(2) * KEYS):
        index = start + tl.arange(0, KEYS)
        real = index < count
        if not context.CHOSEN:
            entries = visible - count + index
        else:
            entries = tl.load(context.chosen + token * context.MOST + index, real, 0)
        lines = locate(context.cache, token, entries, real)[:, None]
        vectors = tl.load(lines + columns, real[:, None] & (columns < VALUES), 0.0).to(query.dtype)
        scores = tl.dot(query, vectors.T, input_precision="ieee")
        if rest is not None:
            later = VALUES + tl.arange(0, rest.shape[1])[None, :]
            keys = tl.load(lines + later, real[:, None] & (later < context.cache.SIZE), 0.0)
            scores = tl.dot(rest, keys.to(rest.dtype).T, scores, input_precision="ieee")
        scores = tl.where(real[None, :], scores * scale, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        total = total * shrink + tl.sum(weights, 1)
        out = tl.dot(
            weights.to(query.dtype), vectors, out * shrink[:, None], input_precision="ieee"
        )
        peak = higher
    return out, peak, total


@triton.jit
def _attend_sparse(
    queries, first, second, sinks, outputs, partials, scale,
    HEADS: tl.constexpr, VALUES: tl.constexpr, WIDTH: tl.constexpr, TOGETHER: tl.constexpr,
    KEYS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    size: tl.constexpr = first.cache.SIZE
    token, split, splits = tl.program_id(1).to(tl.int64), tl.program_id(2), tl.num_programs(2)
    heads = tl.program_id(0) * TOGETHER + tl.arange(0, TOGETHER)
    held, columns = tl.minimum(heads, HEADS - 1), tl.arange(0, WIDTH)[None, :]
    peak, total = start_softmax(sinks, held, split == 0)
    await_previous(PDL)
    queries += (token * HEADS + held[:, None]) * size
    query, rest = tl.load(queries + columns, columns < VALUES, 0.0), None
    if size > VALUES:
        later = VALUES + tl.arange(0, max(triton.next_power_of_2(size - VALUES), 16))[None, :]
        rest = tl.load(queries + later, later < size, 0.0)
    out = tl.zeros((TOGETHER, WIDTH), tl.float32)
    out, peak, total = _absorb(
        out, peak, total, query, rest, first, token, split, scale, VALUES, KEYS
    )
    if second is not None:  # from the other end, so that short contexts go to different splits
        out, peak, total = _absorb(
            out, peak, total, query, rest, second, token, splits - 1 - split, scale, VALUES, KEYS
        )
    inside = (heads[:, None] < HEADS) & (columns < VALUES)
    if partials is None:
        at = outputs + (token * HEADS + heads[:, None]) * VALUES + columns
        tl.store(at, out / total[:, None], inside)
    else:
        mine = partials + ((token * splits + split) * HEADS + heads) * (WIDTH + 16)
        tl.store(mine[:, None] + columns, out, inside & (total[:, None] > 0))
        tl.store(mine + WIDTH, peak, heads < HEADS)
        tl.store(mine + WIDTH + 1, total, heads < HEADS)


@triton.jit(do_not_specialize=["splits"])
def _merge_sparse(
    partials, after, rotary_positions, outputs, splits,
    HEADS: tl.constexpr, VALUES: tl.constexpr, WIDTH: tl.constexpr, SPLITS: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """A split that found no entries has stored only its total of 0."""
    await_previous(PDL)
    head, token = tl.program_id(0), tl.program_id(1)
    position = tl.load(rotary_positions + token)
    split, columns = tl.arange(0, SPLITS)[:, None], tl.arange(0, WIDTH)[None, :]
    partials += ((token * splits + split) * HEADS + head) * (WIDTH + 16)
    peaks = tl.load(partials + WIDTH, split < splits, float("-inf"))
    totals = tl.load(partials + WIDTH + 1, split < splits, 0.0)
    outs = tl.load(partials + columns, (totals > 0) & (columns < VALUES), 0.0)
    weights = tl.exp2(peaks - tl.max(peaks))
    out = tl.sum(outs * weights, 0, keep_dims=True) / tl.sum(totals * weights)
    at = outputs + (token * HEADS + head) * VALUES + columns
    tl.store(at, transformed(out, after, position), columns < VALUES)


def attend_sparse(queries: Tensor, contexts: list[Context], heads: Heads) -> Tensor:
    (tokens, count, _), processors = queries.shape, multiprocessors(queries.device)
    values, scale, sinks, after = heads
    many = count > FEW_TOKENS.heads and tokens * count >= processors * MANY_TOKENS.heads // 4
    many &= fits_large_tiles(queries.device)
    tuning = FLOAT32 if queries.element_size() > 2 else MANY_TOKENS if many else FEW_TOKENS
    blocks, width = triton.cdiv(count, tuning.heads), max(triton.next_power_of_2(values), 16)
    first, second, *_ = *map(_arguments, contexts), None
    tiles = sum(triton.cdiv(_most(each), tuning.keys) or _MOST_SPLITS for each in contexts)
    splits = min(max(2 * processors // (tokens * blocks), 1), tiles, _MOST_SPLITS)
    outputs, partials = queries.new_empty(tokens, count, values), None
    if splits > 1:
        partials = queries.new_empty(tokens, splits, count, width + 16, dtype=torch.float32)
    metadata = contexts[0].cache.metadata
    fitted(_attend_sparse, (blocks, tokens, splits), queries.device)(
        queries, first, second, sinks, outputs, partials, scale * LOG2_E.value, count, values,
        width, tuning.heads, tuning.keys, num_warps=tuning.warps, num_stages=tuning.stages,
        **dependent_launch(queries),
    )  # fmt: skip
    if splits > 1:
        _merge_sparse[(count, tokens)](
            partials, TransformArguments.of(after or Transform(), values),
            metadata.rotary_positions, outputs, splits, count, values, width,
            triton.next_power_of_2(splits), num_warps=8, **dependent_launch(queries),
        )  # fmt: skip
    elif after is not None:  # in the attention's own kernel, it would spill registers
        outputs = transform_heads(outputs, after, metadata)
    return outputs


def _most(context: Context) -> int:
    return (context.window or 0) if context.chosen is None else context.chosen.shape[1]


def _arguments(context: Context) -> _ContextArguments:
    cache, _, chosen = context
    # Triton cannot compare a tuple that holds None with None.
    listed = cache.metadata.positions if chosen is None else chosen
    constants = tl.constexpr(chosen is not None), tl.constexpr(_most(context))
    return _ContextArguments(CacheArguments.of(cache), listed, *constants)
