"""One kernel convolves every token. A second then updates the rings, which the first has read."""

import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.batch import StateCache, StateMetadata
from aserve.kernels.convolution import reference
from aserve.kernels.convolution.reference import Convolution
from aserve.kernels.dependent_launch import await_previous, dependent_launch

_TOKENS = 16  # to a program of `_convolve`
_KEPT_CHANNELS = 1024  # to a program of `_keep_inputs`
_PIECES_AT_ONCE = 64


@triton.jit(do_not_specialize=["count"])
def _convolve(
    x, gates, weight, bias, rings, tokens, positions, out, count, x_stride, gate_stride,
    ring_stride, VALUES: tl.constexpr, KEY: tl.constexpr, CHANNELS: tl.constexpr,
    GATES: tl.constexpr, TAPS: tl.constexpr, RING: tl.constexpr, NORMALIZES: tl.constexpr,
    TOKENS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program takes a block of values, one head of keys or queries, or a block of gates."""
    await_previous(PDL)
    value_blocks: tl.constexpr = (VALUES + BLOCK - 1) // BLOCK
    key_heads: tl.constexpr = (CHANNELS - VALUES) // KEY
    block, within = tl.program_id(0), tl.arange(0, BLOCK)[None, :]
    token = (tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)[:, None]).to(tl.int64)
    real = token < count
    out += token * (CHANNELS + GATES)
    if block >= value_blocks + key_heads:
        gate = (block - value_blocks - key_heads) * BLOCK + within
        copied = real & (gate < GATES)
        tl.store(out + CHANNELS + gate, tl.load(gates + token * gate_stride + gate, copied), copied)
        return
    is_key = block >= value_blocks
    first = tl.where(is_key, VALUES + (block - value_blocks) * KEY, block * BLOCK)
    channel = tl.multiple_of(first, min(VALUES & -VALUES, KEY & -KEY)) + within
    inside = channel < tl.where(is_key, first + KEY, VALUES)
    row, offset = tl.load(tokens + 2 * token, real, 0), tl.load(tokens + 2 * token + 1, real, 0)
    position = tl.load(positions + token, real, 0)
    rings += row.to(tl.int64) * ring_stride + channel
    total = tl.zeros((TOKENS, BLOCK), tl.float32)
    for back in tl.static_range(TAPS):
        value = tl.load(
            x + (token - back) * x_stride + channel, real & inside & (offset >= back), 0
        )
        if back > 0:
            in_ring = real & inside & (offset < back) & (position >= back)
            value += tl.load(rings + (position - back) % RING * CHANNELS, in_ring, 0)
        tap = tl.load(weight + (TAPS - 1 - back) * CHANNELS + channel, inside, 0)
        total += value.to(tl.float32) * tap.to(tl.float32)
    if bias is not None:
        total += tl.load(bias + channel, inside, 0).to(tl.float32)
    total *= tl.sigmoid(total)
    if NORMALIZES:
        scale = tl.rsqrt(tl.sum(total * total, 1, keep_dims=True) + reference.L2_EPS)
        total *= tl.where(is_key, scale, 1.0)
    tl.store(out + channel, total, real & inside)


@triton.jit
def _keep_inputs(
    x, out, rings, drafts, positions, counts, pieces, absorbed, snapshots, x_stride, ring_stride,
    draft_stride, row_stride, CHANNELS: tl.constexpr, WIDTH: tl.constexpr, TAPS: tl.constexpr,
    RING: tl.constexpr, PAGE: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    await_previous(PDL)
    channel = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = channel < CHANNELS
    for index in range(tl.program_id(1), tl.load(counts + 1), tl.num_programs(1)):
        piece = pieces + 4 * index
        token, row = tl.load(piece).to(tl.int64), tl.load(piece + 1).to(tl.int64)
        count, absorbs = tl.load(piece + 2), tl.load(piece + 3)
        start = tl.load(positions + token)
        ring = rings + row * ring_stride + channel
        for page in range(
            tl.minimum(tl.load(absorbed + index), start) // PAGE, (start + absorbs) // PAGE
        ):
            slot = tl.load(snapshots + row * row_stride + page).to(tl.int64)
            if slot > 0:
                for back in tl.static_range(1, TAPS):
                    position = (page + 1) * PAGE - back
                    place = position % RING * CHANNELS
                    own = x + (token + position - start) * x_stride + channel
                    value = tl.load(own, inside & (position >= start), 0)
                    value += tl.load(ring + place, inside & (position < start), 0)
                    tl.store(rings + slot * ring_stride + channel + place, value, inside)
        tl.debug_barrier()
        for later in range(tl.maximum(count - RING, 0), count):
            kept = tl.load(x + (token + later) * x_stride + channel, inside)
            tl.store(ring + (start + later) % RING * CHANNELS, kept, inside)
        if drafts is not None:
            for later in range(absorbs, count):
                mixed = tl.load(out + (token + later) * WIDTH + channel, channel < WIDTH)
                at = row * draft_stride + (start + later) % RING * WIDTH + channel
                tl.store(drafts + at, mixed, channel < WIDTH)


def convolve(
    x: Tensor, gates: Tensor, conv: Convolution, cache: StateCache, metadata: StateMetadata
) -> Tensor:
    (taps, channels), ring, count = conv.weight.shape, cache.inputs.shape[1], len(x)
    _, heads, value_size, key_size = cache.states.shape
    values, width = heads * value_size, channels + gates.shape[1]
    block = max(triton.next_power_of_2(key_size), 128)
    blocks = sum(triton.cdiv(n, block) for n in (values, gates.shape[1]))
    out = x.new_empty(count, width)
    _convolve[(blocks + (channels - values) // key_size, triton.cdiv(count, _TOKENS))](
        x, gates, conv.weight, conv.bias, cache.inputs, metadata.tokens, metadata.positions, out,
        count, x.stride(0), gates.stride(0), cache.inputs.stride(0), values, key_size, channels,
        gates.shape[1], taps, ring, conv.normalizes, _TOKENS, block, **dependent_launch(x),
    )  # fmt: skip
    _keep_inputs[(triton.cdiv(width, _KEPT_CHANNELS), min(len(metadata.pieces), _PIECES_AT_ONCE))](
        x, out, cache.inputs, cache.drafts, metadata.positions, metadata.counts, metadata.pieces,
        metadata.absorbed, metadata.snapshots, x.stride(0), cache.inputs.stride(0),
        0 if cache.drafts is None else cache.drafts.stride(0), metadata.snapshots.stride(0),
        channels, width, taps, ring, metadata.page_size, _KEPT_CHANNELS, **dependent_launch(x),
    )  # fmt: skip
    return out
