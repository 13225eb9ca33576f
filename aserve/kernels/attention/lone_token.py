"""Head norms, rotation, the cache write and attention in one launch, for a step of one token.

Such a step waits for latency, not bandwidth. All but the token's own keys and values were cached by
earlier steps, so a program loads its first block of them before it waits for the projection. That
would be wrong with several tokens, of which one may fill a page that another shares.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.attention.reference import Softmax
from aserve.kernels.attention.softmax import (
    PARTIAL_PADDING,
    merge_partials,
    soft_capped,
    splits_at_once,
    start_softmax,
    store_partials,
)
from aserve.kernels.attention.triton import Tuning, attend
from aserve.kernels.batch import ITEM_FIELDS, AttentionMetadata
from aserve.kernels.constants import LOG2_E
from aserve.kernels.dependent_launch import await_previous, dependent_launch, start_next
from aserve.kernels.hardware import fitted
from aserve.kernels.rope.reference import HeadNorms
from aserve.kernels.rope.triton import rope_write

_FIELDS = tl.constexpr(ITEM_FIELDS)
_MOST_HELD = 2048  # numbers of a program's query heads. More would spill its registers
FIRST_KEYS = 64  # the block that is loaded before the wait, with heads of up to 256 bytes
LATER = Tuning(32, 4, 3)


class _Shape(NamedTuple):
    heads: int
    kv_heads: int
    size: int
    width: int  # the size, padded
    turned: int
    page: int
    window: int  # or 0
    cap: float  # or 0
    first_keys: int
    keys: int
    height: int  # query heads of a program, padded
    merged: int  # splits that the merge loads at once


@triton.jit
def _rotation(angles, norm, SHAPE: tl.constexpr):
    """What each number of a head and its partner are multiplied by, with the norm's weight."""
    HALF: tl.constexpr = SHAPE.turned // 2
    columns = tl.arange(0, SHAPE.width)[None, :]
    own, other = tl.full(columns.shape, 1.0, tl.float32), tl.zeros(columns.shape, tl.float32)
    if HALF > 0:
        own = tl.load(angles + columns % HALF, columns < 2 * HALF, 1.0)
        other = tl.load(angles + columns % HALF + HALF, columns < 2 * HALF, 0.0)
        other = tl.where(columns < HALF, -other, other)
    if norm is not None:
        own *= tl.load(norm + columns, columns < SHAPE.size, 0.0).to(tl.float32)
        if HALF > 0:
            other *= tl.load(norm + (columns + HALF) % (2 * HALF)).to(tl.float32)
    return own, other


@triton.jit
def _load_heads(starts, SHAPE: tl.constexpr):
    """Each number, and its partner in the rotation."""
    HALF: tl.constexpr = SHAPE.turned // 2
    columns = tl.arange(0, SHAPE.width)[None, :]
    value = tl.load(starts + columns, columns < SHAPE.size, 0.0).to(tl.float32)
    partner = value
    if HALF > 0:
        partner = tl.load(starts + (columns + HALF) % (2 * HALF)).to(tl.float32)
    return value, partner


@triton.jit
def _prepare(heads, rotation, eps, SHAPE: tl.constexpr):
    out = heads[0] * rotation[0] + heads[1] * rotation[1]
    if eps is not None:
        out *= tl.rsqrt(tl.sum(heads[0] * heads[0], 1, keep_dims=True) / SHAPE.size + eps)
    return out


@triton.jit
def _load_block(cache, pages, start, span, KEYS: tl.constexpr, SHAPE: tl.constexpr):
    """Keys, values, and which of them lie in the span. Other slots may not hold finite numbers."""
    HALF: tl.constexpr = SHAPE.kv_heads * SHAPE.size
    within, columns = tl.arange(0, KEYS), tl.arange(0, SHAPE.width)[None, :]
    seen = (start + within >= span[0]) & (start + within < span[1])
    page = tl.load(pages + start // SHAPE.page, start < span[1], 0).to(tl.int64)
    at = cache + (page * SHAPE.page + start % SHAPE.page) * 2 * HALF
    at += within[:, None] * 2 * HALF + columns
    inside = seen[:, None] & (columns < SHAPE.size)
    values = tl.load(at + HALF, inside, 0.0)
    return tl.load(at, inside, 0.0), values, seen


@triton.jit
def _scaled(scores, scale, SHAPE: tl.constexpr):
    """In base 2."""
    if SHAPE.cap > 0:
        scores = soft_capped(scores, scale, SHAPE.cap)
    return scores * scale


@triton.jit
def _take_block(out, peak, total, query, block, scale, SHAPE: tl.constexpr):
    keys, values, seen = block
    scores = tl.dot(query, tl.trans(keys.to(query.dtype)), input_precision="ieee")
    scores = tl.where(seen[None, :], _scaled(scores, scale, SHAPE), float("-inf"))
    higher = tl.maximum(peak, tl.max(scores, 1))
    weights, shrink = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
    out = tl.dot(
        weights.to(query.dtype), values.to(query.dtype), out * shrink[:, None],
        input_precision="ieee",
    )  # fmt: skip
    return out, higher, total * shrink + tl.sum(weights, 1)


@triton.jit
def _attend_lone(
    qkv, cache, outputs, partials, work, places, rope, softmax, scale, row_pages,
    SHAPE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program takes one split of the context, for all the heads of one KV head."""
    lengths, items, arrivals = work
    page_table, positions, rotary_positions, slots = places
    angles, query_norm, key_norm, eps, value_norm = rope
    sinks, cache_scales = softmax
    SIZE: tl.constexpr = SHAPE.size
    GROUP: tl.constexpr = SHAPE.heads // SHAPE.kv_heads
    kv_head, split = tl.program_id(0), tl.program_id(1)
    start_next(PDL)
    splits, item, position = tl.load(lengths), items + split * _FIELDS, tl.load(positions)
    pages = page_table + tl.load(item + 1).to(tl.int64) * row_pages
    begin, end = tl.load(item + 2), tl.minimum(tl.load(item + 3), position)
    turns, slot = tl.load(rotary_positions).to(tl.int64), tl.load(slots).to(tl.int64)
    if split >= splits:  # the first split waits, which keeps the launches in order
        return
    if SHAPE.window:
        begin = tl.maximum(begin, position + 1 - SHAPE.window)
    start, cache = begin // SHAPE.first_keys * SHAPE.first_keys, cache + kv_head * SIZE
    if angles is not None:
        angles += turns * SHAPE.turned
    rotations = _rotation(angles, query_norm, SHAPE), _rotation(angles, key_norm, SHAPE)
    members, columns = tl.arange(0, SHAPE.height), tl.arange(0, SHAPE.width)[None, :]
    heads = kv_head * GROUP + members % GROUP
    peak, total = start_softmax(sinks, heads, split == 0)
    key_scale, value_scale = 1.0, 1.0
    if cache_scales is not None:
        key_scale, value_scale = tl.load(cache_scales), tl.load(cache_scales + 1)
    scale *= key_scale
    slot = cache + slot * 2 * SHAPE.kv_heads * SIZE
    block = _load_block(cache, pages, start, (begin, end), SHAPE.first_keys, SHAPE)
    await_previous(PDL)

    # The token's own key and value are repeated for each query head, to keep them in its threads.
    repeated = 0 * members[:, None]
    own = qkv + (SHAPE.heads + kv_head) * SIZE + repeated
    query, key = _load_heads(qkv + heads[:, None] * SIZE, SHAPE), _load_heads(own, SHAPE)
    value = tl.load(own + SHAPE.kv_heads * SIZE + columns, columns < SIZE, 0.0).to(tl.float32)
    query = _prepare(query, rotations[0], eps, SHAPE).to(qkv.dtype.element_ty)
    key = (_prepare(key, rotations[1], eps, SHAPE) / key_scale).to(cache.dtype.element_ty)
    if value_norm is not None:
        gain = tl.load(value_norm + columns, columns < SIZE, 0.0).to(tl.float32)
        value = _prepare((value, value), (gain, 0.0), eps, SHAPE)
    value = (value / value_scale).to(cache.dtype.element_ty)
    last = split == splits - 1
    stored = last & (members[:, None] == 0) & (columns < SIZE)
    tl.store(slot + repeated + columns, key, stored)
    tl.store(slot + repeated + columns + SHAPE.kv_heads * SIZE, value, stored)
    score = _scaled(tl.sum(query.to(tl.float32) * key.to(tl.float32), 1), scale, SHAPE)
    score = tl.where(last, score, float("-inf"))
    higher = tl.maximum(peak, score)
    weight = tl.exp2(score - higher)
    total, peak = total * tl.exp2(peak - higher) + weight, higher
    out = value.to(tl.float32) * weight[:, None]

    out, peak, total = _take_block(out, peak, total, query, block, scale, SHAPE)
    for later in range(start + SHAPE.first_keys, end, SHAPE.keys):
        more = _load_block(cache, pages, later, (begin, end), SHAPE.keys, SHAPE)
        out, peak, total = _take_block(out, peak, total, query, more, scale, SHAPE)
    out *= (value_scale / tl.where(total > 0, total, 1.0))[:, None]  # a split may be empty
    real = members < GROUP
    if splits == 1:
        tl.store(outputs + heads[:, None] * SIZE + columns, out, real[:, None] & (columns < SIZE))
        return
    store_partials(partials, split * SHAPE.heads + heads, real, out, peak, total, SIZE)
    tl.debug_barrier()
    if tl.atomic_add(arrivals + kv_head, 1, sem="acq_rel") == splits - 1:
        tl.store(arrivals + kv_head, 0)
        merge_partials(
            partials, kv_head * GROUP, outputs + kv_head * GROUP * SIZE, splits, SHAPE.heads, GROUP,
            SIZE, SHAPE.width, SHAPE.merged,
        )  # fmt: skip


def attend_lone(
    qkv: Tensor,
    cache: Tensor,
    angles: Tensor | None,
    norms: HeadNorms | None,
    scale: float,
    window: int | None,
    metadata: AttentionMetadata,
    softmax: Softmax | None = None,
) -> Tensor:
    """`rope_write` and then `attend`. It returns [1, heads * head size]."""
    work, (_, _, kv_heads, size) = metadata.work, cache.shape
    assert work is not None
    sinks, cap, cache_scales = softmax or Softmax()
    heads, width = qkv.shape[1] // size - 2 * kv_heads, max(triton.next_power_of_2(size), 16)
    (keys, warps, stages), wide = LATER, max(width * qkv.element_size() // 256, 1)
    first_keys = min(max(FIRST_KEYS // wide, 16), metadata.page_size)
    height = max(triton.next_power_of_2(heads // kv_heads), warps)  # so that no head spans warps
    if height * width > _MOST_HELD:
        queries = rope_write(qkv, cache, angles, norms, metadata, cache_scales)
        return attend(queries, cache, scale, window, metadata, softmax).flatten(1)
    turned = 0 if angles is None else angles.shape[1]
    merged = splits_at_once(heads // kv_heads, width, warps)
    shape = _Shape(
        heads, kv_heads, size, width, turned, metadata.page_size, window or 0, cap or 0,
        first_keys, min(keys, first_keys), height, merged,
    )  # fmt: skip
    outputs = qkv.new_empty(1, heads * size)
    padded = width + PARTIAL_PADDING.value
    partials = qkv.new_empty(len(work.items), heads, padded, dtype=torch.float32)
    fitted(_attend_lone, (kv_heads, len(work.items)), cache.device)(
        qkv, cache, outputs, partials, (work.lengths, work.items, work.arrivals),
        (metadata.page_table, metadata.positions, metadata.rotary_positions, metadata.slots),
        (angles, *(norms or (None,) * 4)), (sinks, cache_scales), scale * LOG2_E.value,
        metadata.page_table.stride(0), shape, num_warps=warps, num_stages=stages,
        **dependent_launch(qkv),
    )  # fmt: skip
    return outputs
