"""Paged attention: split-KV for decodes and their drafts, tiles of queries for prefills.

Both kernels have a grid that depends on the step's size alone, and read their work on the device.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from aserve.kernels.attention.hopper import Heads, attend_tiles, fits_hopper
from aserve.kernels.attention.reference import Softmax
from aserve.kernels.attention.softmax import (
    PARTIAL_PADDING,
    merge_partials,
    soft_capped,
    splits_at_once,
    start_softmax,
    store_partials,
)
from aserve.kernels.batch import (
    ITEM_FIELDS,
    TILE_FIELDS,
    TILE_TOKENS,
    VERIFY_TOKENS,
    AttentionMetadata,
)
from aserve.kernels.constants import LOG2_E
from aserve.kernels.dependent_launch import (
    await_previous,
    dependent_launch,
    prefetch_span,
    start_next,
)
from aserve.kernels.hardware import fits_large_tiles, fitted, multiprocessors

_MOST_VALUES = 256  # columns of a prefill's output that fit in the registers of one program


class Tuning(NamedTuple):
    keys: int  # to a block
    warps: int
    stages: int


DECODE = Tuning(64, 2, 3)
FEW_DECODES = Tuning(64, 4, 5)  # with few programs, each must load a block while it multiplies one
VERIFY = Tuning(64, 4, 2)
PREFILL = Tuning(64, 4, 4)
NARROW = Tuning(64, 8, 3)  # a prefill on Hopper with heads of 128 bytes
LARGE = Tuning(128, 8, 5)  # a prefill that fills Hopper's shared memory with heads of 256 bytes
WIDE = Tuning(32, 4, 2)  # heads of more than 256 bytes, which would outgrow shared memory
WIDE_LARGE = {256: Tuning(64, 8, 2), 512: Tuning(32, 8, 2)}  # their prefill on Hopper, by width


@triton.jit
def _absorb(
    out, peak, total, query, positions, cache, blocks, column, pages, begin, end, limit, scale,
    KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr, WINDOW: tl.constexpr,
    KEYS: tl.constexpr, CAP: tl.constexpr, MASKED: tl.constexpr, reach=None,
):  # fmt: skip
    """Take in the keys from `begin` to `end`. Unless MASKED, every query sees them all.

    An `out` that is narrower than the query takes the part of the values that the grid names.
    `reach` is the last key that each query sees, if that is not its own.
    """
    stride: tl.constexpr = 2 * KV_HEADS * SIZE
    columns = tl.arange(0, query.shape[1])[None, :]
    within = tl.arange(0, KEYS)
    cache += column
    for start in range(begin, end, KEYS):
        seen = start + within
        if PAGE % KEYS == 0:
            slot = tl.load(pages + start // PAGE).to(tl.int64) * PAGE + start % PAGE
            at = cache + slot * stride + (within[:, None] * stride + columns)
            lines = cache + slot * stride + within[:, None] * stride
        else:
            page = tl.load(pages + tl.minimum(seen, limit - 1) // PAGE).to(tl.int64)
            lines = cache + ((page * PAGE + seen % PAGE) * stride)[:, None]
            at = lines + columns
        if out.shape[1] != query.shape[1]:
            own = tl.program_id(2) * out.shape[1] + tl.arange(0, out.shape[1])[None, :]
            keys = tl.load(at, (seen[:, None] < limit) & (columns < SIZE), 0.0)
            values = tl.load(
                lines + KV_HEADS * SIZE + own, (seen[:, None] < limit) & (own < SIZE), 0.0
            )
        elif MASKED or query.shape[1] != SIZE:
            # Slots past the end hold stale data of other requests, which may not be finite.
            inside = (seen[:, None] < limit) & (columns < SIZE)
            keys = tl.load(at, inside, 0.0)
            values = tl.load(at + KV_HEADS * SIZE, inside, 0.0)
        elif blocks is not None:
            keys = blocks.load([slot.to(tl.int32), column])
            values = blocks.load([slot.to(tl.int32), column + KV_HEADS * SIZE])
        else:
            keys = tl.load(at)
            values = tl.load(at + KV_HEADS * SIZE)
        keys, values = keys.to(query.dtype), values.to(query.dtype)
        scores = tl.dot(query, tl.trans(keys), input_precision="ieee")
        if CAP is not None:
            scores = soft_capped(scores, scale, CAP)
        if MASKED:
            visible = seen[None, :] <= (positions if reach is None else reach)
            if WINDOW is not None:
                visible &= seen[None, :] > positions - WINDOW
            scores = tl.where(visible, scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - higher[:, None])
        shrink = tl.exp2(peak - higher)
        total = total * shrink + tl.sum(weights, 1)
        out *= shrink[:, None]
        out = tl.dot(weights.to(values.dtype), values, out, input_precision="ieee")
        peak = higher
    return out, peak, total


@triton.jit
def _prefill(
    queries, cache, outputs, page_table, lengths, tiles, blocks, ahead, sinks, cache_scales, scale,
    row_pages,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr,
    WINDOW: tl.constexpr, KEYS: tl.constexpr, WIDTH: tl.constexpr, FIELDS: tl.constexpr,
    TOKENS: tl.constexpr, CAP: tl.constexpr, VALUES: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(0)
    if cache_scales is not None:
        scale *= tl.load(cache_scales)
    column = head // (HEADS // KV_HEADS) * SIZE
    within = tl.arange(0, TOKENS)[:, None]
    columns = tl.arange(0, WIDTH)[None, :]
    for index in range(tl.program_id(1), tl.load(lengths + 1), tl.num_programs(1)):
        tile = tiles + index * FIELDS
        pages = page_table + tl.load(tile + 1).to(tl.int64) * row_pages
        first, count = tl.load(tile + 2), tl.load(tile + 3)
        at = ((tl.load(tile) + within) * HEADS + head) * SIZE + columns
        inside = (within < count) & (columns < SIZE)
        query = tl.load(queries + at, inside, 0.0)
        out = tl.zeros((TOKENS, VALUES), tl.float32)
        peak, total = start_softmax(sinks, head + tl.zeros((TOKENS,), tl.int32), True)
        limit = first + count
        diagonal = first // KEYS * KEYS
        clear = 0
        if WINDOW is not None:
            oldest = tl.maximum(first + 1 - WINDOW, 0) // KEYS * KEYS
            clear = tl.minimum(tl.cdiv(tl.maximum(limit - WINDOW, 0), KEYS) * KEYS, diagonal)
            out, peak, total = _absorb(
                out, peak, total, query, first + within, cache, blocks, column, pages,
                oldest, clear, limit, scale, KV_HEADS, SIZE, PAGE, WINDOW, KEYS, CAP, True,
            )  # fmt: skip
        out, peak, total = _absorb(
            out, peak, total, query, first + within, cache, blocks, column, pages,
            clear, diagonal, limit, scale, KV_HEADS, SIZE, PAGE, WINDOW, KEYS, CAP, False,
        )  # fmt: skip
        if ahead is None:
            out, peak, total = _absorb(
                out, peak, total, query, first + within, cache, blocks, column, pages,
                diagonal, limit, limit, scale, KV_HEADS, SIZE, PAGE, WINDOW, KEYS, CAP, True,
            )  # fmt: skip
        else:
            reach = first + within + tl.load(ahead + tl.load(tile) + within, within < count, 0)
            end = tl.max(tl.where(within < count, reach, 0)) + 1
            out, peak, total = _absorb(
                out, peak, total, query, first + within, cache, blocks, column, pages,
                diagonal, end, end, scale, KV_HEADS, SIZE, PAGE, WINDOW, KEYS, CAP, True, reach,
            )  # fmt: skip
        if cache_scales is not None:
            out *= tl.load(cache_scales + 1)
        if VALUES == WIDTH:
            tl.store(outputs + at, out / total[:, None], inside)
        else:
            own = tl.program_id(2) * VALUES + tl.arange(0, VALUES)[None, :]
            place = ((tl.load(tile) + within) * HEADS + head) * SIZE + own
            tl.store(outputs + place, out / total[:, None], (within < count) & (own < SIZE))


@triton.jit
def _decode(
    queries, cache, outputs, page_table, lengths, items, positions, partials, arrivals, sinks,
    cache_scales, scale, row_pages,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr,
    WINDOW: tl.constexpr, KEYS: tl.constexpr, WIDTH: tl.constexpr, FIELDS: tl.constexpr,
    TOKENS: tl.constexpr, CAP: tl.constexpr, MERGED: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program takes one item, of up to TOKENS tokens, for all the heads of one KV head."""
    kv_head, index = tl.program_id(0), tl.program_id(1)
    start_next(PDL)
    # The work lists and the step's layout precede its first layer, so they can be read early.
    listed, item = tl.load(lengths), items + index * FIELDS
    token, row, begin, end = tl.load(item), tl.load(item + 1), tl.load(item + 2), tl.load(item + 3)
    first, splits = tl.load(item + 4), tl.load(item + 5)
    count = tl.load(item + 6) if TOKENS > 1 else 1
    if cache_scales is not None:
        scale *= tl.load(cache_scales)
    position = tl.load(positions + token, index < listed, 0)
    end = tl.minimum(end, position + count)
    if WINDOW is not None:
        begin = tl.maximum(begin, tl.maximum(position + 1 - WINDOW, 0) // KEYS * KEYS)
    pages = page_table + row.to(tl.int64) * row_pages
    if PDL and TOKENS > 1 and SIZE % 8 == 0:
        # Memory would rest while RoPE runs. An item's first block lies in one piece, and each of
        # its programs asks for a share. In steps without drafts, this was slower.
        ahead = tl.minimum(tl.minimum(end - begin, PAGE - begin % PAGE), KEYS)
        if (index < listed) & (ahead > 0):
            slot = tl.load(pages + begin // PAGE).to(tl.int64) * PAGE + begin % PAGE
            prefetch_span(cache + (slot * KV_HEADS + kv_head * ahead) * 2 * SIZE, ahead * 2 * SIZE)
    await_previous(PDL)
    if index >= listed:
        return
    group: tl.constexpr = HEADS // KV_HEADS
    height: tl.constexpr = max(triton.next_power_of_2(group * TOKENS), 16)
    members = tl.arange(0, height)  # each is one head of one token
    later, real = members // group, members < group * count
    heads = later * HEADS + kv_head * group + members % group  # counted from the first token's
    columns = tl.arange(0, WIDTH)[None, :]
    at = (token * HEADS + heads[:, None]) * SIZE + columns
    inside = real[:, None] & (columns < SIZE)
    peak, total = start_softmax(sinks, kv_head * group + members % group, index == first)
    out, peak, total = _absorb(
        tl.zeros((height, WIDTH), tl.float32), peak, total, tl.load(queries + at, inside, 0.0),
        position + later[:, None] if TOKENS > 1 else position,
        cache, None, kv_head * SIZE, pages, begin, end, end, scale, KV_HEADS, SIZE, PAGE, WINDOW,
        KEYS, CAP, True,
    )  # fmt: skip
    if cache_scales is not None:
        out *= tl.load(cache_scales + 1)
    out /= tl.where(total > 0, total, 1.0)[:, None]  # a split may be empty
    if splits == 1:
        tl.store(outputs + at, out, inside)
        return
    store_partials(partials, index * TOKENS * HEADS + heads, real, out, peak, total, SIZE)
    if TOKENS == 1:
        # Whichever split ends last merges them all, in their own order. That saves a launch.
        tl.debug_barrier()
        arrived = arrivals + first * KV_HEADS + kv_head
        if tl.atomic_add(arrived, 1, sem="acq_rel") == splits - 1:
            tl.store(arrived, 0)
            merge_partials(
                partials, first * HEADS + kv_head * group,
                outputs + (token * HEADS + kv_head * group) * SIZE, splits, HEADS, group, SIZE,
                WIDTH, MERGED,
            )  # fmt: skip


@triton.jit
def _merge_verified(
    partials, outputs, lengths, merges, HEADS: tl.constexpr, SIZE: tl.constexpr,
    WIDTH: tl.constexpr, TOKENS: tl.constexpr, MERGED: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """With several tokens to an item, merging is too much work to leave to one decode program."""
    head, token = tl.program_id(0), tl.program_id(1)
    entry = merges + 3 * token
    splits = tl.load(entry + 1, token < tl.load(lengths + 2), 0)
    item, later = tl.load(entry, splits > 1), tl.load(entry + 2, splits > 1)
    await_previous(PDL)
    if splits > 1:
        merge_partials(
            partials, (item * TOKENS + later) * HEADS + head,
            outputs + (token * HEADS + head) * SIZE, splits, TOKENS * HEADS, 1, SIZE, WIDTH, MERGED,
        )  # fmt: skip


def attend(
    queries: Tensor,
    cache: Tensor,
    scale: float,
    window: int | None,
    metadata: AttentionMetadata,
    softmax: Softmax | None = None,
) -> Tensor:
    work = metadata.work
    assert work is not None
    sinks, cap, cache_scales = softmax or Softmax()
    tokens, heads, size = queries.shape
    kv_heads = cache.shape[2]
    width = max(triton.next_power_of_2(size), 16)
    wide = width * queries.element_size() > 256
    # Queries stay in shared memory, and the widest heads' take most of a small card's.
    cramped = width * queries.element_size() > 512 and not fits_large_tiles(cache.device)
    outputs = torch.empty_like(queries)
    tensors = (queries, cache, outputs, metadata.page_table)
    scalars = (sinks, cache_scales, scale * LOG2_E.value, metadata.page_table.stride(0))
    shape = (heads, kv_heads, size, metadata.page_size, window)
    ahead, page = metadata.seen_ahead(window), metadata.page_size
    usual = cap is None and cache_scales is None and ahead is None
    if len(work.tiles) and usual and fits_hopper(cache, size, page):
        layout = Heads(heads, heads // kv_heads, size, size, kv_heads * size, page, window)
        attend_tiles(*tensors, work, scale, layout, sinks=sinks)
    elif len(work.tiles):
        keys, warps, stages = WIDE if wide else PREFILL
        if cache.element_size() == 2 and size in (64, 128) and fits_large_tiles(cache.device):
            keys, warps, stages = LARGE if size == 128 else NARROW
        if queries.element_size() == 2 and width in WIDE_LARGE and fits_large_tiles(cache.device):
            keys, warps, stages = WIDE_LARGE[width]
        values = min(width, _MOST_VALUES)
        blocks = None  # a TMA descriptor of the cache, which pays only for tensor-core types
        if values == size and cache.element_size() == 2 and page % keys == 0:
            blocks = TensorDescriptor.from_tensor(cache.flatten(1), [keys, size])
        listed, rows = (work.lengths, work.tiles), TILE_TOKENS
        if cramped:
            rows = 64 * 1024 // (width * queries.element_size())
            listed = _cut_tiles(*listed, rows)
        # Idle programs cost time, so the grid fits long pieces, and loops over many short ones.
        grid = heads, triton.cdiv(tokens, rows) + 2, width // values
        fitted(_prefill, grid, cache.device)(
            *tensors, *listed, blocks, ahead, *scalars, *shape, keys, width, TILE_FIELDS,
            rows, cap, values, num_warps=warps, num_stages=stages,
        )  # fmt: skip
    plain = FEW_DECODES if tokens * kv_heads <= multiprocessors(cache.device) else DECODE
    keys, warps, stages = WIDE if wide else plain if work.merges is None else VERIFY
    if cramped:
        keys //= 2
    if width == 256 and queries.element_size() == 2 and fits_large_tiles(cache.device):
        stages = 3  # with two, a block's load cannot overlap the previous block's arithmetic
    together = 1 if work.merges is None else VERIFY_TOKENS
    warps = max(warps, min(triton.next_power_of_2(together * heads // kv_heads) // 16, 8))
    merged = splits_at_once(heads // kv_heads, width, warps)
    padded = width + PARTIAL_PADDING.value
    partials = queries.new_empty(len(work.items), together, heads, padded, dtype=torch.float32)
    fitted(_decode, (kv_heads, len(work.items)), cache.device)(
        *tensors, work.lengths, work.items, metadata.positions, partials, work.arrivals, *scalars,
        *shape, keys, width, ITEM_FIELDS, together, cap, merged, num_warps=warps, num_stages=stages,
        **dependent_launch(queries),
    )  # fmt: skip
    if work.merges is not None:
        # More tokens mostly mean more requests, each of which has fewer splits.
        merged = min(max(256 // triton.next_power_of_2(tokens), 4), 32)
        _merge_verified[(heads, tokens)](
            partials, outputs, work.lengths, work.merges, heads, size, width, together, merged,
            **dependent_launch(queries),
        )  # fmt: skip
    return outputs


def _cut_tiles(lengths: Tensor, tiles: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """The same work in tiles of fewer rows. An empty one goes to position 0, and reads no key."""
    done = torch.arange(0, TILE_TOKENS, rows, dtype=tiles.dtype, device=tiles.device)
    token, row, first, count = tiles[:, :, None].unbind(1)
    left = (count - done).clamp(0, rows)
    fields = token + done, row.expand_as(left), (first + done) * (left > 0), left
    return lengths * len(done), torch.stack(fields, -1).flatten(0, 1)
