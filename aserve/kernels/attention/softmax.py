"""The online softmax that the attention kernels share. It is in base 2.

A long context is split among programs. Each leaves a *partial* for each head: its output, and the
logarithm of its sum of weights, which is all that a merge needs to know of its scores.
"""

# Kernels grow tuples, which Triton cannot annotate.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from aserve.kernels.constants import LOG2_E

FLOOR = tl.constexpr(-1e30)  # a running maximum that starts finite never subtracts -inf from -inf
PARTIAL_PADDING = tl.constexpr(16)  # numbers after a partial's output, to keep the next one aligned
_MERGED_BY_A_THREAD = 64  # numbers that it loads at once. More would spill its registers
_MOST_AT_ONCE = 8  # splits


@triton.jit
def start_softmax(sinks, heads, applies):
    """The running maximum and sum before any key. A sink counts as a key with no value."""
    peak, total = tl.full(heads.shape, FLOOR, tl.float32), tl.zeros(heads.shape, tl.float32)
    if sinks is not None:
        peak = tl.where(applies, tl.load(sinks + heads) * LOG2_E, peak)
        total = tl.where(applies, 1.0, total)
    return peak, total


@triton.jit
def soft_capped(scores, scale, CAP: tl.constexpr):
    """Gemma's cap. The scores are not yet multiplied by `scale`, and neither is the result."""
    bound: tl.constexpr = CAP * LOG2_E
    return (2 * tl.sigmoid(scores * (2 * scale / bound)) - 1) * (bound / scale)  # that is tanh


@triton.jit
def store_partials(partials, heads, real, out, peak, total, SIZE: tl.constexpr):
    """`out` is divided by `total` already. A split that saw no key has zeros in both."""
    WIDTH: tl.constexpr = out.shape[1]
    columns = tl.arange(0, WIDTH)[None, :]
    partials += heads * (WIDTH + PARTIAL_PADDING)
    tl.store(partials[:, None] + columns, out, real[:, None] & (columns < SIZE))
    tl.store(partials + WIDTH, peak + tl.log2(total), real)


def splits_at_once(heads: int, width: int, warps: int) -> int:
    """For `merge_partials`, where a program of attention merges this many heads itself."""
    numbers = triton.next_power_of_2(heads) * width
    return int(min(max(_MERGED_BY_A_THREAD * 32 * warps // numbers, 1), _MOST_AT_ONCE))


@triton.jit
def merge_partials(
    partials, first, outputs, splits, STRIDE: tl.constexpr, GROUP: tl.constexpr,
    SIZE: tl.constexpr, WIDTH: tl.constexpr, AT_ONCE: tl.constexpr,
):  # fmt: skip
    """Combine the GROUP heads from `first` on over their splits, which lie STRIDE heads apart.

    Each thread takes its own numbers through all the splits, and so waits for no other.
    """
    each = tl.arange(0, triton.next_power_of_2(GROUP) * WIDTH)
    heads, columns = each // WIDTH, each % WIDTH
    inside = (heads < GROUP) & (columns < SIZE)
    out, total = tl.zeros(each.shape, tl.float32), tl.zeros(each.shape, tl.float32)
    peak = tl.full(each.shape, FLOOR, tl.float32)
    for start in range(0, splits, AT_ONCE):
        parts, masses, higher = (), (), peak
        for later in tl.static_range(AT_ONCE):
            at = partials + (first + (start + later) * STRIDE + heads) * (WIDTH + PARTIAL_PADDING)
            real = inside & (start + later < splits)
            parts += (tl.load(at + columns, real, 0.0, cache_modifier=".cg"),)
            masses += (tl.load(at + WIDTH, real, FLOOR, cache_modifier=".cg"),)
        for later in tl.static_range(AT_ONCE):
            higher = tl.maximum(higher, masses[later])
        out, total, peak = out * tl.exp2(peak - higher), total * tl.exp2(peak - higher), higher
        for later in tl.static_range(AT_ONCE):
            share = tl.exp2(masses[later] - peak)
            out, total = out + share * parts[later], total + share
    tl.store(outputs + heads * SIZE + columns, out / total, inside)
