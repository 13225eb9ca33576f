"""Latent attention. The cache keeps one vector a token: the normed latent, then a rotated key."""

from typing import NamedTuple

import torch
from torch import Tensor

from aserve.kernels.batch import AttentionMetadata
from aserve.kernels.norm.reference import Norm, rms_norm
from aserve.kernels.rope.reference import to_cache


class Latent(NamedTuple):
    up: Tensor  # [heads, key size + value size, rank]: from a latent to keys and values
    key_size: int  # without the rotated part
    norm: Norm
    scale: float
    interleaved: bool  # whether rotation pairs neighbours, not halves


def attend_latent(
    queries: Tensor,
    compressed: Tensor,
    cache: Tensor,
    angles: Tensor,
    latent: Latent,
    metadata: AttentionMetadata,
) -> Tensor:
    """Store `compressed`, and attend. [tokens, heads * size] in, [tokens, heads * values] out."""
    heads, _, rank = latent.up.shape
    size, angles = latent.key_size, angles.index_select(0, metadata.rotary_positions)
    wide = queries.float().unflatten(1, (heads, -1))
    turned = _rotate(wide[..., size:], angles[:, None], latent.interleaved)
    normed = rms_norm(compressed[:, :rank], latent.norm.weight, latent.norm.eps)
    shared_key = _rotate(compressed[:, rank:].float(), angles, latent.interleaved)
    cache = cache.flatten(1)
    cache[metadata.slots] = to_cache(torch.cat([normed.float(), shared_key], dim=1), cache)
    # The projections move to the query and the output, so all heads read the cache as it is.
    up = latent.up.float()
    absorbed = torch.einsum("thk,hkr->thr", wide[..., :size], up[:, :size])
    absorbed = torch.cat([absorbed, turned], dim=-1) * latent.scale
    mixed = []
    for piece in metadata.pieces:
        context = cache.index_select(0, piece.slots).float()
        scores = absorbed[piece.tokens] @ context.T
        later = (
            torch.arange(len(context), device=cache.device) > metadata.positions[piece.tokens, None]
        )
        mixed.append(
            scores.masked_fill_(later[:, None], -torch.inf).softmax(-1) @ context[:, :rank]
        )
    return torch.einsum("thr,hvr->thv", torch.cat(mixed), up[:, size:]).flatten(1).to(queries.dtype)


def _rotate(x: Tensor, angles: Tensor, interleaved: bool) -> Tensor:
    cos, sin = angles.chunk(2, dim=-1)
    low, high = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)
