"""Head norms, rotation and the cache write in one call."""

import math

import numpy as np
import torch
from torch import Tensor

from aserve.kernels.batch import AttentionMetadata
from aserve.kernels.cpu.launch import BF16, FLOAT32, INT32, kernel, own_share
from aserve.kernels.cpu.vectors import given, read, store
from aserve.kernels.rope import reference
from aserve.kernels.rope.reference import HeadNorms


@kernel(BF16, BF16, BF16, FLOAT32, INT32, INT32, FLOAT32, FLOAT32, int, int, int, int, int, float)
def _rope_write(arguments):
    qkv, queries, cache, angles, positions, slots, query_norm, key_norm = arguments[0][:8]
    tokens, heads, kv_heads, size, half, eps = arguments[0][8:]
    head = np.empty(size, np.float32)
    for token in own_share(tokens):
        for index in range(heads + 2 * kv_heads):
            for at in range(size):
                head[at] = read(qkv, (token * (heads + 2 * kv_heads) + index) * size + at)
            if index < heads + kv_heads:
                if given(query_norm):
                    squares = np.float32(0)
                    for at in range(size):
                        squares += head[at] * head[at]
                    scale = np.float32(1 / math.sqrt(squares / size + eps))
                    weight = query_norm if index < heads else key_norm
                    for at in range(size):
                        head[at] *= scale * weight[at]
                row = 2 * half * positions[token]
                for at in range(half):
                    cos, sin = angles[row + at], angles[row + half + at]
                    low, high = head[at], head[half + at]
                    head[at], head[half + at] = low * cos - high * sin, high * cos + low * sin
            out, place = queries, token * heads + index
            if index >= heads:
                out, place = cache, slots[token] * 2 * kv_heads + index - heads
            for at in range(size):
                store(out, place * size + at, head[at])


def rope_write(
    qkv: Tensor,
    cache: Tensor,
    angles: Tensor | None,
    norms: HeadNorms | None,
    metadata: AttentionMetadata,
    scales: Tensor | None = None,
) -> Tensor:
    if cache.dtype is not BF16 or (norms is not None and norms.value is not None):
        return reference.rope_write(qkv, cache, angles, norms, metadata, scales)
    (tokens, width), (_, _, kv_heads, size) = qkv.shape, cache.shape
    heads, half = width // size - 2 * kv_heads, 0 if angles is None else angles.shape[1] // 2
    queries = torch.empty(tokens, heads, size, dtype=BF16)
    weights = (norms.query.float(), norms.key.float()) if norms else (None, None)
    _rope_write(
        qkv.contiguous(), queries, cache, angles, metadata.rotary_positions.contiguous(),
        metadata.slots.contiguous(), *weights, tokens, heads, kv_heads, size, half,
        norms.eps if norms else 0.0, parallel=tokens > 4,
    )  # fmt: skip
    return queries
