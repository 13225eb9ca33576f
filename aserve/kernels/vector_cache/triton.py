"""Norm, rotation and cache write in one launch, and how other kernels address such a cache."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.batch import AttentionMetadata
from aserve.kernels.dependent_launch import await_previous, dependent_launch
from aserve.kernels.vector_cache.reference import Transform, VectorCache

_NUMBERS = 4096  # that one program transforms


class CacheArguments(NamedTuple):
    """A `VectorCache` as kernels take it."""

    pages: Tensor
    table: Tensor
    rows: Tensor
    positions: Tensor
    page_stride: int
    table_stride: int
    ROW_STRIDE: Any
    PER_PAGE: Any
    SIZE: Any
    RATIO: Any

    @staticmethod
    def of(cache: VectorCache) -> "CacheArguments":
        pages, ratio, metadata = cache
        table, rows = metadata.page_table, metadata.rows
        assert rows is not None
        constants = map(tl.constexpr, (rows.stride(0), *pages.shape[1:], ratio))
        strides = pages.stride(0), table.stride(0)
        return CacheArguments(pages, table, rows, metadata.positions, *strides, *constants)


class TransformArguments(NamedTuple):
    """A `Transform` as kernels take it. A size of 0 switches its part off."""

    angles: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    eps: float
    NORMED: Any
    START: Any
    TURNED: Any
    INTERLEAVED: Any
    SIGN: Any

    @staticmethod
    def of(transform: Transform, size: int) -> "TransformArguments":
        angles, start, interleaved, inverse, eps, weight, bias = transform
        normed = 0 if eps is None else size if weight is None else len(weight)
        turned = 0 if angles is None else angles.shape[1]
        constants = map(tl.constexpr, (normed, start, turned, interleaved, -1 if inverse else 1))
        return TransformArguments(angles, weight, bias, eps or 0.0, *constants)


@triton.jit
def visible_entries(cache, token):
    return (tl.load(cache.positions + token) + 1) // cache.RATIO


@triton.jit
def locate(cache, token, entries, real):
    """The addresses of these entries of the token's request."""
    row = tl.load(cache.rows + token * cache.ROW_STRIDE).to(tl.int64)
    page = tl.load(cache.table + row * cache.table_stride + entries // cache.PER_PAGE, real, 0)
    within = entries % cache.PER_PAGE * cache.SIZE
    return cache.pages + page.to(tl.int64) * cache.page_stride + within


@triton.jit
def locate_slot(cache, slot):
    page = (slot // cache.PER_PAGE).to(tl.int64)
    return cache.pages + page * cache.page_stride + slot % cache.PER_PAGE * cache.SIZE


@triton.jit
def transformed(x, transform, position):
    """`x` is [vectors, a power of two] in float32."""
    columns = tl.arange(0, x.shape[1])[None, :]
    if transform.NORMED > 0:
        normed = columns < transform.NORMED
        part = tl.where(normed, x, 0.0)
        if transform.bias is not None:
            mean = tl.sum(part, 1, keep_dims=True) / transform.NORMED
            part = tl.where(normed, part - mean, 0.0)
        part *= tl.rsqrt(tl.sum(part * part, 1, keep_dims=True) / transform.NORMED + transform.eps)
        if transform.weight is not None:
            part *= tl.load(transform.weight + columns, normed, 0.0).to(tl.float32)
        if transform.bias is not None:
            part += tl.load(transform.bias + columns, normed, 0.0).to(tl.float32)
        x = tl.where(normed, part, x)
    if transform.TURNED > 0:
        half: tl.constexpr = transform.TURNED // 2
        angles = transform.angles + position.to(tl.int64) * transform.TURNED
        if transform.INTERLEAVED:
            even, odd = x.reshape(x.shape[0], x.shape[1] // 2, 2).split()
            # Angles loaded in the vectors' shape get their layout, so nothing crosses threads.
            pair = tl.arange(0, even.shape[1])[None, :].broadcast_to(even.shape)
            pair -= transform.START // 2
            turns = (pair >= 0) & (pair < half)
            cos = tl.load(angles + pair, turns, 1.0)
            sin = tl.load(angles + half + pair, turns, 0.0) * transform.SIGN
            x = tl.join(even * cos - odd * sin, odd * cos + even * sin).reshape(x.shape)
        else:
            offset = columns - transform.START
            turns, low = (offset >= 0) & (offset < transform.TURNED), offset < half
            places = tl.where(turns, tl.where(low, columns + half, columns - half), 0)
            partner = tl.gather(x, places.broadcast_to(x.shape), 1)
            cos = tl.load(angles + offset % half, turns, 1.0)
            sin = tl.load(angles + half + offset % half, turns, 0.0) * transform.SIGN
            x = tl.where(turns, x * cos + tl.where(low, -partner, partner) * sin, x)
    return x


@triton.jit
def _transform_heads(
    x, out, transform, positions, stride,
    HEADS: tl.constexpr, SIZE: tl.constexpr, TOGETHER: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    await_previous(PDL)
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * TOGETHER + tl.arange(0, TOGETHER)[:, None]
    columns = tl.arange(0, triton.next_power_of_2(SIZE))[None, :]
    at, inside = heads * SIZE + columns, (heads < HEADS) & (columns < SIZE)
    vectors = tl.load(x + token * stride + at, inside, 0.0).to(tl.float32)
    vectors = transformed(vectors, transform, tl.load(positions + token))
    tl.store(out + token * HEADS * SIZE + at, vectors, inside)


@triton.jit
def _write_vectors(x, transform, cache, slots, rotary_positions, stride, PDL: tl.constexpr):
    await_previous(PDL)
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token)
    columns = tl.arange(0, triton.next_power_of_2(cache.SIZE))[None, :]
    vector = tl.load(x + token * stride + columns, columns < cache.SIZE, 0.0).to(tl.float32)
    vector = transformed(vector, transform, tl.load(rotary_positions + token))
    tl.store(locate_slot(cache, slot) + columns, vector, columns < cache.SIZE)


def transform_heads(x: Tensor, transform: Transform, metadata: AttentionMetadata) -> Tensor:
    tokens, heads, size = x.shape
    together = max(min(_NUMBERS // triton.next_power_of_2(size), triton.next_power_of_2(heads)), 1)
    out = torch.empty_like(x, memory_format=torch.contiguous_format)
    _transform_heads[(tokens, triton.cdiv(heads, together))](
        x, out, TransformArguments.of(transform, size), metadata.rotary_positions, x.stride(0),
        heads, size, together, **dependent_launch(x),
    )  # fmt: skip
    return out


def write_vectors(x: Tensor, transform: Transform, cache: VectorCache) -> None:
    _write_vectors[(len(x),)](
        x, TransformArguments.of(transform, x.shape[1]), CacheArguments.of(cache),
        cache.metadata.slots, cache.metadata.rotary_positions, x.stride(0), **dependent_launch(x),
    )  # fmt: skip
