"""From the fused projection to attention's inputs: head norms, rotation and the cache write."""

from typing import NamedTuple

import torch
from torch import Tensor

from aserve.kernels.batch import AttentionMetadata
from aserve.kernels.gemm.reference import FP8, to_fp8
from aserve.kernels.norm.reference import rms_norm


class HeadNorms(NamedTuple):
    query: Tensor
    key: Tensor
    eps: float
    value: Tensor | None = None


def to_cache(x: Tensor, cache: Tensor) -> Tensor:
    """An FP8 cache needs no scales where its exponent spans what keys and values take."""
    return to_fp8(x) if cache.dtype == FP8 else x.to(cache.dtype)


def rope_write(
    qkv: Tensor,
    cache: Tensor,
    angles: Tensor | None,
    norms: HeadNorms | None,
    metadata: AttentionMetadata,
    scales: Tensor | None = None,
) -> Tensor:
    """Store keys and values, divided by their two `scales` if any, and return the queries.

    `angles` is [positions, cosines + sines], and turns as much of each head as it is wide.
    """
    _, _, kv_heads, size = cache.shape
    heads = qkv.view(qkv.shape[0], -1, size)
    turned = heads[:, :-kv_heads].float()
    if norms is not None:
        query = rms_norm(turned[:, :-kv_heads], norms.query, norms.eps)
        turned = torch.cat([query, rms_norm(turned[:, -kv_heads:], norms.key, norms.eps)], 1)
    if angles is not None:
        turned = rotate(turned, angles.index_select(0, metadata.rotary_positions))
    heads[:, :-kv_heads] = turned
    if norms is not None and norms.value is not None:
        heads[:, -kv_heads:] = rms_norm(heads[:, -kv_heads:], norms.value, norms.eps)
    stored = heads[:, -2 * kv_heads :].unflatten(1, (2, kv_heads))
    if scales is not None:
        stored = stored.float() / scales[:, None, None]
    cache[metadata.slots] = to_cache(stored, cache)
    return heads[:, : -2 * kv_heads]


def rope_queries(
    queries: Tensor, angles: Tensor, norms: HeadNorms, metadata: AttentionMetadata
) -> Tensor:
    """For a layer that has no keys of its own. Queries are [tokens, heads, head size]."""
    normed = rms_norm(queries.float(), norms.query, norms.eps)
    return rotate(normed, angles.index_select(0, metadata.rotary_positions)).to(queries.dtype)


def rotate(heads: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles.unsqueeze(1).chunk(2, dim=-1)
    low, high = heads[..., : angles.shape[1]].chunk(2, dim=-1)
    rest = heads[..., angles.shape[1] :]
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1)
