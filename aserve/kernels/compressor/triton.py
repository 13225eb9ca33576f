"""A program stores one token's input, and pools the group if that token completes one.

It cannot wait for other programs' stores, so it takes this step's inputs from where they came.
"""

import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.attention.softmax import FLOOR
from aserve.kernels.dependent_launch import await_previous, dependent_launch
from aserve.kernels.vector_cache.reference import Transform, VectorCache
from aserve.kernels.vector_cache.triton import (
    CacheArguments,
    TransformArguments,
    locate,
    locate_slot,
    transformed,
)

_AT_ONCE = 8  # tokens


@triton.jit
def _either(new, cached, fresh, inside):
    """Rounded as the cache holds it, so that it does not matter where a step began."""
    stored = tl.load(cached, inside & ~fresh, 0.0)
    rounded = tl.load(new, inside & fresh, 0.0).to(tl.float32).to(stored.dtype)
    return tl.where(fresh, rounded, stored).to(tl.float32)


@triton.jit
def _compress(
    x, inputs, slots, bias, transform, entries, rotary_positions, stride,
    AT_ONCE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    await_previous(PDL)
    token = tl.program_id(0).to(tl.int64)
    last, row = tl.load(entries.positions + token), tl.load(inputs.rows + token * inputs.ROW_STRIDE)
    first = tl.load(rotary_positions + token) + 1 - entries.RATIO
    every = tl.arange(0, triton.next_power_of_2(inputs.SIZE))
    own = tl.load(x + token * stride + every, every < inputs.SIZE).to(tl.float32)
    tl.store(locate_slot(inputs, tl.load(slots + token)) + every, own, every < inputs.SIZE)
    if (last + 1) % entries.RATIO != 0:
        return
    width: tl.constexpr = inputs.SIZE // 2
    span: tl.constexpr = entries.RATIO * width // entries.SIZE
    columns = tl.arange(0, triton.next_power_of_2(entries.SIZE))[None, :]
    place = locate(entries, token, last // entries.RATIO, True)
    peak = tl.full(columns.shape, FLOOR, tl.float32)
    total, pooled = tl.zeros(columns.shape, tl.float32), tl.zeros(columns.shape, tl.float32)
    for start in range(0, span, AT_ONCE):
        within = start + tl.arange(0, AT_ONCE)[:, None]
        position = last + 1 - span + within
        real = (within < span) & (position >= 0)
        inside = real & (columns < entries.SIZE)
        half = within // entries.RATIO * entries.SIZE + columns
        source = token + position - last
        rows = tl.load(inputs.rows + source * inputs.ROW_STRIDE, (source >= 0) & real, -1)
        fresh, at = rows == row, locate(inputs, token, position, real) + half
        new = x + source * stride + half
        values = _either(new, at, fresh, inside)
        logits = _either(new + width, at + width, fresh, inside)
        logits += tl.load(bias + within % entries.RATIO * width + half, inside, 0.0)
        logits = tl.where(real, logits, float("-inf"))
        higher = tl.maximum(peak, tl.max(logits, 0, keep_dims=True))
        weights, shrink = tl.exp(logits - higher), tl.exp(peak - higher)
        total = total * shrink + tl.sum(weights, 0, keep_dims=True)
        pooled = pooled * shrink + tl.sum(weights * values, 0, keep_dims=True)
        peak = higher
    tl.store(place + columns, transformed(pooled / total, transform, first), columns < entries.SIZE)


def compress(
    x: Tensor, inputs: VectorCache, bias: Tensor, transform: Transform, entries: VectorCache
) -> None:
    _compress[(len(x),)](
        x, CacheArguments.of(inputs), inputs.metadata.slots, bias,
        TransformArguments.of(transform, entries.pages.shape[2]), CacheArguments.of(entries),
        entries.metadata.rotary_positions, x.stride(0), _AT_ONCE, **dependent_launch(x),
    )  # fmt: skip
