"""Latent attention, by two routes. `work_lists.latent_work` says which tokens take which.

Absorbed: the query is projected into the latent space, all heads read the cache as one, and the
result is projected out. That reads little and computes much, which suits tokens that are few.
Expanded: a piece's context is projected to keys and values once, for all its tokens to read.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from aserve.kernels.attention.hopper import Heads, attend_tiles, fits_hopper
from aserve.kernels.attention.softmax import FLOOR
from aserve.kernels.attention.triton import Tuning
from aserve.kernels.batch import ITEM_FIELDS, TILE_FIELDS, TILE_TOKENS, AttentionMetadata
from aserve.kernels.constants import LOG2_E
from aserve.kernels.dependent_launch import (
    await_previous,
    dependent_launch,
    prefetch_span,
    start_next,
)
from aserve.kernels.hardware import fits_large_tiles, fitted, multiprocessors
from aserve.kernels.latent_attention.reference import Latent

DECODE = Tuning(64, 4, 2)  # with one stage, Triton 3.6 compiles it wrongly for Hopper
PREFILL = Tuning(64, 8, 3)
EXPAND = Tuning(64, 4, 3)
WIDE = Tuning(16, 4, 1)  # float32, which would outgrow shared memory
_FEW = tl.constexpr(16)  # tokens, or heads, to a program: the least that `tl.dot` takes
_TURNS = tl.constexpr(8)  # programs that share the list of tokens, at most
_PREFETCHED = tl.constexpr(132)  # items whose first page is fetched before the wait: one wave
_PROGRAMS = 512  # at most, over a list that may be nearly empty


@triton.jit
def _rotate(source, target, angles, inside, ROPE: tl.constexpr, INTERLEAVED: tl.constexpr):
    half = tl.arange(0, ROPE // 2)[None, :]
    if INTERLEAVED:
        pairs = tl.load(source + tl.arange(0, ROPE)[None, :], inside).to(tl.float32)
        low, high = pairs.reshape(pairs.shape[0], ROPE // 2, 2).split()
    else:
        low = tl.load(source + half, inside).to(tl.float32)
        high = tl.load(source + half + ROPE // 2, inside).to(tl.float32)
    cos, sin = angles
    tl.store(target + half, low * cos - high * sin, inside)
    tl.store(target + half + ROPE // 2, high * cos + low * sin, inside)


@triton.jit
def _write_latent(
    program, queries, stride, written, INTERLEAVED: tl.constexpr,
    HEADS: tl.constexpr, KEY: tl.constexpr, ROPE: tl.constexpr, RANK: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """Two programs for a token: one rotates its queries, and one writes its cache entry."""
    compressed, kv_stride, turned, cache, angles, positions, slots, gain, eps = written
    token, half = (program // 2).to(tl.int64), tl.arange(0, ROPE // 2)[None, :]
    angles += tl.load(positions + token).to(tl.int64) * ROPE
    angles = tl.load(angles + half), tl.load(angles + half + ROPE // 2)
    if program % 2 == 0:
        await_previous(PDL)
        heads = tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
        source = queries + token * stride + heads * (KEY + ROPE) + KEY
        target = turned + (token * HEADS + heads) * ROPE
        _rotate(source, target, angles, heads < HEADS, ROPE, INTERLEAVED)
    else:
        compressed += token * kv_stride
        cache += tl.load(slots + token).to(tl.int64) * (RANK + ROPE)
        one, columns = tl.arange(0, 1)[:, None], tl.arange(0, RANK)
        weight = tl.load(gain + columns).to(tl.float32)
        await_previous(PDL)
        wide = tl.load(compressed + columns).to(tl.float32)
        _rotate(compressed + RANK + one, cache + RANK + one, angles, one == 0, ROPE, INTERLEAVED)
        tl.store(cache + columns, wide * tl.rsqrt(tl.sum(wide * wide) / RANK + eps) * weight)


@triton.jit(do_not_specialize=["turns"])
def _prepare_latent(
    queries, up, absorbed, lengths, tokens, stride, written, turns, STRIP: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    HEADS: tl.constexpr, KEY: tl.constexpr, ROPE: tl.constexpr, VALUE: tl.constexpr,
    RANK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """The first programs absorb the queries, and the others are those of `_write_latent`."""
    start_next(PDL)
    program, strips = tl.program_id(0), RANK // STRIP
    if program >= HEADS * strips * turns:
        program -= HEADS * strips * turns
        _write_latent(program, queries, stride, written, INTERLEAVED, HEADS, KEY, ROPE, RANK, PDL)
        return
    head, keys, turn = program % HEADS, tl.arange(0, KEY), program // (HEADS * strips)
    columns = program // HEADS % strips * STRIP + tl.arange(0, STRIP)[None, :]
    weights = tl.load(up + (head * (KEY + VALUE) + keys[:, None]) * RANK + columns)
    count = tl.load(lengths + 2)
    for start in tl.range(turn * _FEW, count, turns * _FEW, num_stages=1):
        index = start + tl.arange(0, _FEW)[:, None]
        token = tl.load(tokens + 3 * index, index < count, 0).to(tl.int64)
        await_previous(PDL)
        query = tl.load(queries + token * stride + head * (KEY + ROPE) + keys[None, :])
        result = tl.dot(query, weights, input_precision="ieee")
        tl.store(absorbed + (index * HEADS + head) * RANK + columns, result, index < count)


@triton.jit
def _decode_latent(
    absorbed, turned, cache, partials, masses, page_table, lengths, items, tokens, positions,
    scale, row_pages, PAGE: tl.constexpr, KEYS: tl.constexpr, FIELDS: tl.constexpr,
    HEADS: tl.constexpr, KEY: tl.constexpr, ROPE: tl.constexpr, VALUE: tl.constexpr,
    RANK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """All is transposed, so that keys and not the few heads fill the tensor cores' long side."""
    start_next(PDL)
    heads = tl.program_id(0) * _FEW + tl.arange(0, _FEW)
    own = tl.minimum(heads, HEADS - 1)[None, :]
    ranks, ropes, within = tl.arange(0, RANK), tl.arange(0, ROPE), tl.arange(0, KEYS)[:, None]
    for number in range(tl.program_id(1), tl.load(lengths), tl.num_programs(1)):
        item = items + number * FIELDS
        index, begin, end = tl.load(item), tl.load(item + 2), tl.load(item + 3)
        pages = page_table + tl.load(item + 1).to(tl.int64) * row_pages
        token, page = tl.load(tokens + 3 * index), tl.load(pages + begin // PAGE)
        end = tl.minimum(end, tl.load(positions + token) + 1)  # which may leave the split empty
        if PDL:
            ahead = tl.minimum(end - begin, PAGE - begin % PAGE)
            if (ahead > 0) & (number < _PREFETCHED):
                slot = page.to(tl.int64) * PAGE + begin % PAGE
                prefetch_span(cache + slot * (RANK + ROPE), ahead * (RANK + ROPE))
        await_previous(PDL)
        query = tl.load(absorbed + (index * HEADS + own) * RANK + ranks[:, None])
        turn = tl.load(turned + (token * HEADS + own) * ROPE + ropes[:, None])
        out = tl.zeros((RANK, _FEW), tl.float32)
        peak = tl.full((_FEW,), FLOOR, tl.float32)
        total = tl.zeros((_FEW,), tl.float32)
        for start in range(begin, end, KEYS):
            slot = page.to(tl.int64) * PAGE + start % PAGE
            page = tl.load(pages + tl.minimum(start + KEYS, end - 1) // PAGE)
            at, seen = cache + slot * (RANK + ROPE) + within * (RANK + ROPE), start + within < end
            latents = tl.load(at + ranks[None, :], seen, 0.0).to(query.dtype)
            shared = tl.load(at + RANK + ropes[None, :], seen, 0.0).to(query.dtype)
            scores = tl.dot(latents, query, input_precision="ieee")
            scores = tl.dot(shared, turn, scores, input_precision="ieee")
            scores = tl.where(seen, scores * scale, float("-inf"))
            higher = tl.maximum(peak, tl.max(scores, 0))
            weights, shrink = tl.exp2(scores - higher[None, :]), tl.exp2(peak - higher)
            total = total * shrink + tl.sum(weights, 0)
            out *= shrink[None, :]
            out = tl.dot(tl.trans(latents), weights.to(query.dtype), out, input_precision="ieee")
            peak = higher
        mine = partials + (number * HEADS + heads[None, :]) * RANK + ranks[:, None]
        tl.store(mine, out / tl.where(total > 0, total, 1.0)[None, :], heads[None, :] < HEADS)
        tl.store(masses + number * HEADS + heads, peak + tl.log2(total), heads < HEADS)
    if tl.program_id(1) == 0:  # even with no work, or the next kernel could overtake the previous
        await_previous(PDL)


@triton.jit
def _merge_values(
    partials, masses, up, outputs, lengths, tokens, STRIP: tl.constexpr,
    HEADS: tl.constexpr, KEY: tl.constexpr, ROPE: tl.constexpr, VALUE: tl.constexpr,
    RANK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    start_next(PDL)
    head, ranks = tl.program_id(0), tl.arange(0, RANK)
    columns = tl.program_id(1) * STRIP + tl.arange(0, STRIP)[None, :]
    weights = tl.load(up + (head * (KEY + VALUE) + KEY + columns) * RANK + ranks[:, None])
    count = tl.load(lengths + 2)
    # Few tokens have many splits each. Then all of a program's rows take splits of one token.
    lanes, within = tl.where(count <= _TURNS, _FEW, 1), tl.arange(0, _FEW)[:, None]
    step = _FEW // lanes
    for start in tl.range(tl.program_id(2) * step, count, tl.num_programs(2) * step, num_stages=1):
        index, lane = start + within // lanes, within % lanes
        entry = tokens + 3 * tl.minimum(index, count - 1)
        token, first, splits = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
        out = tl.zeros((_FEW, RANK), tl.float32)
        peak = tl.full((_FEW, 1), FLOOR, tl.float32)
        total = tl.zeros((_FEW, 1), tl.float32)
        most = tl.max(splits)
        await_previous(PDL)
        for done in tl.range(0, most, lanes, num_stages=2):
            split = done + lane
            at = (first + split) * HEADS + head
            mass = tl.load(masses + at, split < splits, float("-inf"))
            part = tl.load(partials + at * RANK + ranks[None, :], split < splits, 0.0)
            higher = tl.maximum(peak, mass)
            shrink, share = tl.exp2(peak - higher), tl.exp2(mass - higher)
            out, total, peak = out * shrink + part * share, total * shrink + share, higher
        share = 1 / total
        if lanes > 1:
            share = tl.exp2(peak - tl.max(peak))
            share /= tl.sum(share * total)
        values = tl.dot((out * share).to(weights.dtype), weights, input_precision="ieee")
        values = tl.where(lanes > 1, tl.sum(values, 0, keep_dims=True), values)
        at = outputs + (token * HEADS + head) * VALUE + columns
        tl.store(at, values, (index < count) & (lane == 0))
    await_previous(PDL)  # even with no work, as above


@triton.jit
def _expand(
    cache, up, expanded, page_table, lengths, contexts, row_pages,
    PAGE: tl.constexpr, TOKENS: tl.constexpr, DEPTH: tl.constexpr, STRIP: tl.constexpr,
    HEADS: tl.constexpr, KEY: tl.constexpr, ROPE: tl.constexpr, VALUE: tl.constexpr,
    RANK: tl.constexpr,
):  # fmt: skip
    """A line of `expanded` is each head's key and value, then the shared key; or else zeros."""
    width: tl.constexpr = HEADS * (KEY + VALUE)
    within = tl.arange(0, TOKENS)[:, None]
    columns = tl.program_id(0) * STRIP + tl.arange(0, STRIP)[None, :]
    for index in range(tl.program_id(1), tl.load(lengths + 3), tl.num_programs(1)):
        row, start = tl.load(contexts + 3 * index), tl.load(contexts + 3 * index + 1)
        seen = start + within < tl.load(contexts + 3 * index + 2)
        page = tl.load(page_table + row.to(tl.int64) * row_pages + start // PAGE).to(tl.int64)
        at = cache + (page * PAGE + start % PAGE) * (RANK + ROPE) + within * (RANK + ROPE)
        out = tl.zeros((TOKENS, STRIP), tl.float32)
        for done in range(0, RANK, DEPTH):
            ranks = done + tl.arange(0, DEPTH)
            weights = tl.load(up + columns * RANK + ranks[:, None])
            latents = tl.load(at + ranks[None, :], seen, 0.0).to(weights.dtype)
            out = tl.dot(latents, weights, out, input_precision="ieee")
        lines = expanded + (index * TOKENS + within).to(tl.int64) * (width + ROPE)
        tl.store(lines + columns, out)
        if tl.program_id(0) == 0:
            ropes = tl.arange(0, ROPE)[None, :]
            tl.store(lines + width + ropes, tl.load(at + RANK + ropes, seen, 0.0).to(tl.float32))


@triton.jit
def _take_in(
    out, peak, total, query, turn, positions, keys, shared, values, line, column, begin, end, scale,
    WIDTH: tl.constexpr, KEYS: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    for start in range(begin, end, KEYS):
        scores = tl.dot(query, keys.load([line + start, column]).T, input_precision="ieee")
        scores = tl.dot(turn, shared.load([line + start, WIDTH]).T, scores, input_precision="ieee")
        if MASKED:
            scores = tl.where(start + tl.arange(0, KEYS) <= positions, scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights, shrink = tl.exp2(scores * scale - higher[:, None]), tl.exp2(peak - higher)
        total = total * shrink + tl.sum(weights, 1)
        block = values.load([line + start, column + query.shape[1]])
        out = tl.dot(weights.to(block.dtype), block, out * shrink[:, None], input_precision="ieee")
        peak = higher
    return out, peak, total


@triton.jit
def _prefill_latent(
    queries, turned, keys, shared, values, outputs, lengths, tiles, scale, stride,
    KEYS: tl.constexpr, FIELDS: tl.constexpr, TOKENS: tl.constexpr,
    HEADS: tl.constexpr, KEY: tl.constexpr, ROPE: tl.constexpr, VALUE: tl.constexpr,
    RANK: tl.constexpr,
):  # fmt: skip
    head, within = tl.program_id(0), tl.arange(0, TOKENS)[:, None]
    for index in range(tl.program_id(1), tl.load(lengths + 1), tl.num_programs(1)):
        tile = tiles + index * FIELDS
        line, first, count = tl.load(tile + 1), tl.load(tile + 2), tl.load(tile + 3)
        token, inside = tl.load(tile) + within, within < count
        at = queries + token.to(tl.int64) * stride + head * (KEY + ROPE)
        query = tl.load(at + tl.arange(0, KEY)[None, :], inside, 0.0)
        own = token * HEADS + head
        turn = tl.load(turned + own * ROPE + tl.arange(0, ROPE)[None, :], inside, 0.0)
        out = tl.zeros((TOKENS, VALUE), tl.float32)
        peak = tl.full((TOKENS,), FLOOR, tl.float32)
        total = tl.zeros((TOKENS,), tl.float32)
        diagonal, column = first // KEYS * KEYS, head * (KEY + VALUE)
        out, peak, total = _take_in(
            out, peak, total, query, turn, first + within, keys, shared, values, line, column,
            0, diagonal, scale, HEADS * (KEY + VALUE), KEYS, False,
        )  # fmt: skip
        out, peak, total = _take_in(
            out, peak, total, query, turn, first + within, keys, shared, values, line, column,
            diagonal, first + count, scale, HEADS * (KEY + VALUE), KEYS, True,
        )  # fmt: skip
        tl.store(outputs + own * VALUE + tl.arange(0, VALUE)[None, :], out / total[:, None], inside)


def attend_latent(
    queries: Tensor,
    compressed: Tensor,
    cache: Tensor,
    angles: Tensor,
    latent: Latent,
    metadata: AttentionMetadata,
) -> Tensor:
    work, up, key = metadata.latent_work, latent.up, latent.key_size
    assert work is not None
    tokens, stride, (heads, both, rank) = len(queries), queries.stride(0), up.shape
    rope, value, wide = angles.shape[1], both - key, up.element_size() > 2
    shape, scale = (heads, key, rope, value, rank), latent.scale * LOG2_E.value
    table, row_pages = metadata.page_table, metadata.page_table.stride(0)
    turned, outputs = up.new_empty(tokens, heads, rope), up.new_empty(tokens, heads * value)
    written = (
        compressed, compressed.stride(0), turned, cache, angles, metadata.rotary_positions,
        metadata.slots, *latent.norm[:2],
    )  # fmt: skip
    absorbed, partials = (up.new_empty(n, heads, rank) for n in (tokens, len(work.items)))
    masses = up.new_empty(len(work.items), heads, dtype=torch.float32)
    turns, strip = min(triton.cdiv(tokens, _FEW.value), _TURNS.value), min(rank, 64)
    _prepare_latent[(heads * rank // strip * turns + 2 * tokens,)](
        queries, up, absorbed, work.lengths, work.tokens, stride, written, turns, strip,
        latent.interleaved, *shape, **dependent_launch(up),
    )  # fmt: skip
    keys, warps, stages = WIDE if wide else DECODE
    grid = triton.cdiv(heads, _FEW.value), min(len(work.items), _PROGRAMS)
    fitted(_decode_latent, grid, up.device)(
        absorbed, turned, cache, partials, masses, table, work.lengths, work.items, work.tokens,
        metadata.positions, scale, row_pages, metadata.page_size, keys, ITEM_FIELDS, *shape,
        num_warps=warps, num_stages=stages, **dependent_launch(up),
    )  # fmt: skip
    # Every strip reads the partials again, so strips are wide if their programs all fit at once.
    programs = heads * triton.cdiv(value, 128) * _TURNS.value
    one_wave = tokens >= _TURNS.value and programs <= multiprocessors(up.device)
    strip, warps = (128, 8) if one_wave and not wide and fits_large_tiles(up.device) else (32, 4)
    strip = min(value, strip)
    _merge_values[(heads, value // strip, min(tokens, _TURNS.value))](
        partials, masses, up, outputs, work.lengths, work.tokens, strip, *shape, num_warps=warps,
        **dependent_launch(up),
    )  # fmt: skip
    if not len(work.tiles):
        return outputs
    expanded = up.new_empty(len(work.contexts) * TILE_TOKENS, heads * both + rope)
    depth, warps, stages = EXPAND
    strip = math.gcd(both, 128)
    fitted(_expand, (heads * both // strip, min(len(work.contexts), 32)), up.device)(
        cache, up, expanded, table, work.lengths, work.contexts, row_pages, metadata.page_size,
        TILE_TOKENS, min(depth, rank), strip, *shape, num_warps=warps, num_stages=stages,
    )  # fmt: skip
    if key == value and rope == 64 and fits_hopper(expanded, key):
        layout, by_head = Heads(heads, 1, key + rope, both, key, None), outputs.view(-1, heads, key)
        attend_tiles(queries, expanded, by_head, table, work, latent.scale, layout, rotary=turned)
        return outputs
    keys, warps, stages = PREFILL
    views = (TensorDescriptor.from_tensor(expanded, [keys, size]) for size in (key, rope, value))
    fitted(_prefill_latent, (heads, triton.cdiv(tokens, TILE_TOKENS) + 2), up.device)(
        queries, turned, *views, outputs, work.lengths, work.tiles, scale, stride, keys,
        TILE_FIELDS, TILE_TOKENS, *shape, num_warps=warps, num_stages=stages,
    )  # fmt: skip
    return outputs
