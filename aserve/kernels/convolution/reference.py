"""A causal convolution over each channel, and SiLU. The channels are values, keys and queries.

The last inputs are kept in a ring by position, so a rejected draft token needs no undoing.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from aserve.kernels.batch import StateCache, StateMetadata

L2_EPS = 1e-6


class Convolution(NamedTuple):
    weight: Tensor  # [taps, channels], the oldest token's first
    bias: Tensor | None
    normalizes: bool  # whether each head's keys and queries are then scaled to a length of 1


def convolve(
    x: Tensor, gates: Tensor, conv: Convolution, cache: StateCache, metadata: StateMetadata
) -> Tensor:
    """Returns the convolved channels, followed by the unchanged gates."""
    (taps, channels), ring, size = conv.weight.shape, cache.inputs.shape[1], metadata.page_size
    _, heads, value_size, key_size = cache.states.shape
    out = torch.cat([x, gates], dim=1)
    pieces = metadata.pieces[: int(metadata.counts[1])].tolist()
    for (token, row, count, absorbs), absorbed in zip(
        pieces, metadata.absorbed.tolist(), strict=False
    ):
        start = int(metadata.positions[token])
        earlier = torch.arange(start - ring, start, device=x.device)
        # Line i of `inputs` is the position start - ring + i.
        inputs = torch.where(earlier[:, None] < 0, 0, cache.inputs[row, earlier % ring])
        inputs = torch.cat([inputs, x[token : token + count]])
        spans = inputs[ring + 1 - taps :].float().unfold(0, taps, 1)
        mixed = (spans * conv.weight.T).sum(2)
        mixed = F.silu(mixed if conv.bias is None else mixed + conv.bias)
        if conv.normalizes:
            keys = mixed[:, heads * value_size :].unflatten(1, (-1, key_size))
            keys *= (keys.square().sum(2, keepdim=True) + L2_EPS).rsqrt()
        out[token : token + count, :channels] = mixed
        for page in range(min(absorbed, start) // size, (start + absorbs) // size):
            if slot := int(metadata.snapshots[row, page]):
                kept = torch.arange(1 - taps, 0, device=x.device) + (page + 1) * size
                cache.inputs[slot, kept % ring] = inputs[kept - start + ring]
        cache.inputs[row, (earlier + count) % ring] = inputs[count:]
        if cache.drafts is not None and absorbs < count:
            drafted = torch.arange(start + 1, start + count, device=x.device)
            cache.drafts[row, drafted % ring] = out[token + 1 : token + count]
    return out
