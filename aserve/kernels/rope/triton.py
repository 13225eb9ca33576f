"""Head norms, rotation and the cache write in one launch: a program each for Q, K and V."""

import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.batch import AttentionMetadata
from aserve.kernels.dependent_launch import await_previous, dependent_launch, start_next
from aserve.kernels.rope.reference import HeadNorms


@triton.jit
def _turn(source, target, angles, norm, eps, HEADS: tl.constexpr, HALF: tl.constexpr, divisor=None):
    heads = tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
    columns = tl.arange(0, triton.next_power_of_2(HALF))[None, :]
    at = heads * 2 * HALF + columns
    inside = (heads < HEADS) & (columns < HALF)
    low = tl.load(source + at, inside, 0.0).to(tl.float32)
    high = tl.load(source + at + HALF, inside, 0.0).to(tl.float32)
    if angles is not None:
        cos = tl.load(angles + columns, columns < HALF)
        sin = tl.load(angles + columns + HALF, columns < HALF)
        if norm is not None:
            scale = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / (2 * HALF) + eps)
            low *= scale * tl.load(norm + columns, columns < HALF).to(tl.float32)
            high *= scale * tl.load(norm + columns + HALF, columns < HALF).to(tl.float32)
        low, high = low * cos - high * sin, high * cos + low * sin
    if divisor is not None:
        low, high = low / tl.load(divisor), high / tl.load(divisor)
    tl.store(target + at, low, inside)
    tl.store(target + at + HALF, high, inside)


@triton.jit
def _turn_part(
    source, target, angles, norm, eps, HEADS: tl.constexpr, SIZE: tl.constexpr, HALF: tl.constexpr,
    divisor=None,
):  # fmt: skip
    """Rotate only the first 2 * HALF numbers of each head, which may be none."""
    heads = tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
    columns = tl.arange(0, triton.next_power_of_2(SIZE))[None, :]
    inside = (heads < HEADS) & (columns < SIZE)
    value = tl.load(source + heads * SIZE + columns, inside, 0.0).to(tl.float32)
    if norm is not None:
        scale = tl.rsqrt(tl.sum(value * value, 1, keep_dims=True) / SIZE + eps)
        value *= scale * tl.load(norm + columns, columns < SIZE).to(tl.float32)
    if HALF > 0:
        turns, partners = columns < 2 * HALF, (columns + HALF) % (2 * HALF)
        other = tl.load(source + heads * SIZE + partners, inside & turns, 0.0).to(tl.float32)
        if norm is not None:
            other *= scale * tl.load(norm + partners).to(tl.float32)
        cos = tl.load(angles + columns % HALF, turns, 1.0)
        sin = tl.load(angles + columns % HALF + HALF, turns, 0.0)
        value = value * cos + other * tl.where(columns < HALF, -sin, sin)
    if divisor is not None:
        value /= tl.load(divisor)
    tl.store(target + heads * SIZE + columns, value, inside)


@triton.jit
def _prepare(
    source, target, angles, norm, eps, HEADS: tl.constexpr, SIZE: tl.constexpr,
    TURNED: tl.constexpr, divisor=None,
):  # fmt: skip
    if TURNED == SIZE:
        _turn(source, target, angles, norm, eps, HEADS, SIZE // 2, divisor)
    else:
        _turn_part(source, target, angles, norm, eps, HEADS, SIZE, TURNED // 2, divisor)


@triton.jit
def _rope_write(
    qkv, queries, cache, angles, positions, slots, query_norm, key_norm, eps, value_norm, scales,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, TURNED: tl.constexpr,
    STRIDE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    start_next(PDL)
    token = (tl.program_id(0) // 3).to(tl.int64)
    part = tl.program_id(0) % 3
    qkv += token * STRIDE
    if angles is not None:
        angles += tl.load(positions + token).to(tl.int64) * TURNED
    cache += tl.load(slots + token).to(tl.int64) * 2 * KV_HEADS * SIZE
    value_scale = None if scales is None else scales + 1
    await_previous(PDL)
    if part == 0:
        if HEADS > 0:
            target = queries + token * HEADS * SIZE
            _prepare(qkv, target, angles, query_norm, eps, HEADS, SIZE, TURNED)
    elif part == 1:
        _prepare(qkv + HEADS * SIZE, cache, angles, key_norm, eps, KV_HEADS, SIZE, TURNED, scales)
    elif value_norm is not None:
        values = qkv + (HEADS + KV_HEADS) * SIZE
        _turn_part(
            values, cache + KV_HEADS * SIZE, None, value_norm, eps, KV_HEADS, SIZE, 0, value_scale
        )
    else:
        values = qkv + (HEADS + KV_HEADS) * SIZE
        _turn(values, cache + KV_HEADS * SIZE, None, None, eps, KV_HEADS, SIZE // 2, value_scale)


@triton.jit
def _rope_queries(
    queries, out, angles, positions, norm, eps,
    HEADS: tl.constexpr, SIZE: tl.constexpr, TURNED: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    await_previous(PDL)
    token = tl.program_id(0).to(tl.int64)
    angles += tl.load(positions + token).to(tl.int64) * TURNED
    at = token * HEADS * SIZE
    _prepare(queries + at, out + at, angles, norm, eps, HEADS, SIZE, TURNED)


def rope_queries(
    queries: Tensor, angles: Tensor, norms: HeadNorms, metadata: AttentionMetadata
) -> Tensor:
    out = queries.new_empty(queries.shape)
    _rope_queries[(len(queries),)](
        queries, out, angles, metadata.rotary_positions, norms.query, norms.eps,
        *queries.shape[1:], angles.shape[1], **dependent_launch(out),
    )  # fmt: skip
    return out


def rope_write(
    qkv: Tensor,
    cache: Tensor,
    angles: Tensor | None,
    norms: HeadNorms | None,
    metadata: AttentionMetadata,
    scales: Tensor | None = None,
) -> Tensor:
    _, _, kv_heads, size = cache.shape
    tokens, heads = qkv.shape[0], qkv.shape[1] // size - 2 * kv_heads
    queries = qkv.new_empty(tokens, heads, size)
    turned = 0 if angles is None else angles.shape[1]
    _rope_write[(3 * tokens,)](
        qkv, queries, cache, angles, metadata.rotary_positions, metadata.slots,
        *(norms or (None, None, 0.0, None)), scales, heads, kv_heads, size, turned, qkv.stride(0),
        **dependent_launch(qkv),
    )  # fmt: skip
    return queries
