"""Decode attention that reads the paged cache in place. Prefills are left to torch."""

import math

import numpy as np
import torch
from torch import Tensor

from aserve.kernels.attention import reference
from aserve.kernels.attention.reference import Softmax
from aserve.kernels.batch import AttentionMetadata
from aserve.kernels.cpu.exponential import exp
from aserve.kernels.cpu.launch import BF16, FLOAT32, INT32, kernel, own_share
from aserve.kernels.cpu.vectors import LANES, given, load, prefetch, splat, store, total

_PLAIN = Softmax()
_AHEAD = 8  # slots


@kernel(BF16, BF16, BF16, INT32, INT32, FLOAT32, int, int, int, int, int, float, float)
def _decode(arguments):
    queries, cache, out, items, slots, sinks = arguments[0][:6]
    count, heads, kv_heads, size, window, scale, cap = arguments[0][6:]
    group = heads // kv_heads
    # Threads divide the KV heads before the tokens, whose contexts differ in length.
    for work in own_share(heads * count):
        kv_head, item = work // group // count, 3 * (work // group % count)
        head = kv_head * group + work % group
        token, begin, end = items[item], items[item + 1], items[item + 2]
        begin = max(begin, end - window) if window else begin
        query = (token * heads + head) * size
        weights = np.empty(end - begin, np.float32)
        best = sinks[head] if given(sinks) else np.float32(-np.inf)
        for index in range(end - begin):
            key, products = (slots[begin + index] * 2 * kv_heads + kv_head) * size, splat(0)
            later = (slots[min(begin + index + _AHEAD, end - 1)] * 2 * kv_heads + kv_head) * size
            for at in range(0, size, LANES):
                prefetch(cache, later + at)
                prefetch(cache, key + kv_heads * size + at)  # its value
                products += load(queries, query + at) * load(cache, key + at)
            score = total(products) * np.float32(scale)
            weights[index] = np.float32(cap * math.tanh(score / cap)) if cap else score
            best = max(best, weights[index])
        mass = np.exp(sinks[head] - best) if given(sinks) else np.float32(0)
        for index in range(end - begin):
            weights[index] = exp(weights[index] - best)
            mass += weights[index]
        for at in range(0, size, LANES):
            mixed = splat(0)
            for index in range(end - begin):
                value = ((2 * slots[begin + index] + 1) * kv_heads + kv_head) * size
                mixed += splat(weights[index]) * load(cache, value + at)
            store(out, query + at, mixed * splat(1 / mass))


def attend(
    queries: Tensor,
    cache: Tensor,
    scale: float,
    window: int | None,
    metadata: AttentionMetadata,
    softmax: Softmax | None = None,
) -> Tensor:
    _, heads, size = queries.shape
    if cache.dtype is not BF16 or size % LANES:
        return reference.attend(queries, cache, scale, window, metadata, softmax)
    if metadata.decode_slots is None:
        metadata.decode_slots = _list_decodes(metadata)
    (items, slots), (sinks, cap, _) = metadata.decode_slots, softmax or _PLAIN
    queries, count = queries.contiguous(), items.shape[0]
    out = torch.empty_like(queries)
    _decode(
        queries, cache, out, items, slots, sinks, count, heads, cache.shape[2], size, window or 0,
        scale, cap or 0.0,
    )  # fmt: skip
    if count < len(metadata.pieces):
        reference.attend_prefills(queries.float(), cache, out, scale, window, metadata, softmax)
    return out


def _list_decodes(metadata: AttentionMetadata) -> tuple[Tensor, Tensor]:
    items, slots, end = [], [torch.empty(0, dtype=INT32)], 0
    for piece in metadata.pieces:
        if piece.tokens.stop - piece.tokens.start == 1:
            items.append((piece.tokens.start, end, end := end + len(piece.slots)))
            slots.append(piece.slots)
    return torch.tensor(items, dtype=INT32), torch.cat(slots).int()
