"""One launch for all inputs: a program for each head and each tile of an input's queries.

Nothing that it is compiled for depends on the batch. Softmax is online and in base 2.
"""

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.attention.softmax import FLOOR
from aserve.kernels.constants import LOG2_E
from aserve.kernels.packed_attention.reference import Pattern

TILE = 64  # queries. Both sides of a bias must be padded to a multiple of it


@triton.jit
def _attend_packed(
    q, k, v, out, tiles, bias, scale, Q_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr,
    V_STRIDE: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr,
    WIDTH: tl.constexpr, CAUSAL: tl.constexpr, REACH: tl.constexpr, BIAS_SIDE: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    tile, head = tiles + 3 * tl.program_id(0), tl.program_id(1)
    start, length = tl.load(tile).to(tl.int64), tl.load(tile + 1)
    first = tl.load(tile + 2) * QUERIES
    rows, columns = first + tl.arange(0, QUERIES)[:, None], tl.arange(0, WIDTH)[None, :]
    real = (rows < length) & (columns < SIZE)
    query = tl.load(q + (start + rows) * Q_STRIDE + head * SIZE + columns, real, 0.0)
    k += start * K_STRIDE + head // GROUP * SIZE
    v += start * V_STRIDE + head // GROUP * SIZE
    begin, end = 0, length
    if REACH is not None:
        begin = tl.maximum(first - REACH, 0) // KEYS
        end = tl.minimum(end, first + QUERIES + REACH)
    if CAUSAL:
        end = tl.minimum(end, first + QUERIES)
    peak, total = tl.full([QUERIES], FLOOR, tl.float32), tl.zeros([QUERIES], tl.float32)
    mixed = tl.zeros([QUERIES, WIDTH], tl.float32)
    for block in range(begin, tl.cdiv(end, KEYS)):
        seen = block * KEYS + tl.arange(0, KEYS)
        inside = (seen[:, None] < length) & (columns < SIZE)
        keys = tl.load(k + seen[:, None] * K_STRIDE + columns, inside, 0.0)
        values = tl.load(v + seen[:, None] * V_STRIDE + columns, inside, 0.0)
        scores = tl.dot(query, tl.trans(keys), input_precision="ieee") * scale
        if bias is not None:
            at = bias + (head * BIAS_SIDE + rows) * BIAS_SIDE + seen[None, :]
            scores += tl.load(at).to(tl.float32) * LOG2_E
        visible = seen[None, :] < length
        if CAUSAL:
            visible = visible & (seen[None, :] <= rows)
        if REACH is not None:
            visible = visible & (tl.abs(seen[None, :] - rows) <= REACH)
        scores = tl.where(visible, scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        fade, weights = tl.exp2(peak - higher), tl.exp2(scores - higher[:, None])
        peak, total = higher, total * fade + tl.sum(weights, 1)
        mixed *= fade[:, None]
        mixed = tl.dot(weights.to(values.dtype), values, mixed, input_precision="ieee")
    mixed /= tl.maximum(total, 1e-30)[:, None]  # a row past the input's end may see no key
    tl.store(out + ((start + rows) * HEADS + head) * SIZE + columns, mixed, real)


def query_tiles(lengths: np.ndarray) -> np.ndarray:
    """For each tile: its input's first token and length, and its index within that input."""
    counts = -(-lengths // TILE)
    inputs = np.stack([lengths.cumsum() - lengths, lengths, counts - counts.cumsum()], axis=1)
    tiles = np.repeat(inputs, counts, axis=0).astype(np.int32)
    tiles[:, 2] += np.arange(len(tiles), dtype=np.int32)
    return tiles


def attend_packed(
    q: Tensor, k: Tensor, v: Tensor, tiles: Tensor, pattern: Pattern, bias: Tensor | None
) -> Tensor:
    """A token's heads must lie side by side, as they do in a slice of a fused projection."""
    out, (_, heads, size) = q.new_empty(q.shape), q.shape
    width = max(triton.next_power_of_2(size), 16)
    narrow = width * q.itemsize <= 256  # wider heads would outgrow shared memory
    _attend_packed[(len(tiles), heads)](
        q, k, v, out, tiles, bias, LOG2_E.value * size**-0.5, q.stride(0), k.stride(0),
        v.stride(0), heads, heads // k.shape[1], size, width, *pattern,
        0 if bias is None else bias.shape[1], TILE, TILE if narrow else 16,
        num_warps=4, num_stages=2 if narrow else 1,
    )  # fmt: skip
    return out
