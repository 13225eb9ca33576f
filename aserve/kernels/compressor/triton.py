"""A program for each token, of which only those that complete a group do any work."""

import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.dependent_launch import await_previous, dependent_launch
from aserve.kernels.vector_cache.reference import Transform, VectorCache
from aserve.kernels.vector_cache.triton import (
    CacheArguments,
    TransformArguments,
    locate,
    transformed,
)

_AT_ONCE = 8  # tokens
_FLOOR = tl.constexpr(-1e30)


@triton.jit
def _compress(
    inputs, bias, transform, entries, rotary_positions, AT_ONCE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    await_previous(PDL)
    token = tl.program_id(0)
    last = tl.load(entries.positions + token)
    if (last + 1) % entries.RATIO != 0:
        return
    width: tl.constexpr = inputs.SIZE // 2
    span: tl.constexpr = entries.RATIO * width // entries.SIZE
    columns = tl.arange(0, triton.next_power_of_2(entries.SIZE))[None, :]
    peak = tl.full(columns.shape, _FLOOR, tl.float32)
    total, pooled = tl.zeros(columns.shape, tl.float32), tl.zeros(columns.shape, tl.float32)
    for start in range(0, span, AT_ONCE):
        within = start + tl.arange(0, AT_ONCE)[:, None]
        position = last + 1 - span + within
        real = (within < span) & (position >= 0)
        inside = real & (columns < entries.SIZE)
        half = within // entries.RATIO * entries.SIZE + columns
        at = locate(inputs, token, position, real) + half
        values = tl.load(at, inside, 0.0).to(tl.float32)
        logits = tl.load(at + width, inside, 0.0).to(tl.float32)
        logits += tl.load(bias + within % entries.RATIO * width + half, inside, 0.0)
        logits = tl.where(real, logits, float("-inf"))
        higher = tl.maximum(peak, tl.max(logits, 0, keep_dims=True))
        weights, shrink = tl.exp(logits - higher), tl.exp(peak - higher)
        total = total * shrink + tl.sum(weights, 0, keep_dims=True)
        pooled = pooled * shrink + tl.sum(weights * values, 0, keep_dims=True)
        peak = higher
    first = tl.load(rotary_positions + token) + 1 - entries.RATIO
    place = locate(entries, token, last // entries.RATIO, True)
    tl.store(place + columns, transformed(pooled / total, transform, first), columns < entries.SIZE)


def compress(inputs: VectorCache, bias: Tensor, transform: Transform, entries: VectorCache) -> None:
    positions = entries.metadata.rotary_positions
    _compress[(len(positions),)](
        CacheArguments.of(inputs), bias, TransformArguments.of(transform, entries.pages.shape[2]),
        CacheArguments.of(entries), positions, _AT_ONCE, **dependent_launch(bias),
    )  # fmt: skip
