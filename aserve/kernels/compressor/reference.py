"""The token that completes a group pools it: a weighted mean, with a softmax for each channel."""

import torch
from torch import Tensor

from aserve.kernels.rope.reference import to_cache
from aserve.kernels.vector_cache.reference import Transform, VectorCache, transformed, write_vectors


def compress(
    x: Tensor, inputs: VectorCache, bias: Tensor, transform: Transform, entries: VectorCache
) -> None:
    """`x` joins `inputs`: a token's values, then their logits. `bias` is [group's tokens, logits].

    Where values are twice as wide as an entry, groups overlap: an entry pools the first halves of
    the previous group's values with the second halves of its own.
    """
    write_vectors(x, Transform(), inputs)
    metadata, ratio, size = entries.metadata, entries.ratio, entries.pages.shape[2]
    assert metadata.rows is not None
    ends = ((metadata.positions + 1) % ratio == 0).nonzero()[:, 0]
    rows, last = metadata.rows[ends], metadata.positions[ends]
    span = ratio * bias.shape[1] // size
    pooled = last[:, None] + torch.arange(1 - span, 1, device=last.device)
    values, logits = inputs.read(rows[:, None], pooled.clamp(min=0)).chunk(2, dim=-1)
    logits = logits + bias.repeat(span // ratio, 1)
    if span > ratio:
        values, logits = (
            torch.cat([each[:, :ratio, :size], each[:, ratio:, size:]], dim=1)
            for each in (values, logits)
        )
    weights = logits.masked_fill(pooled[..., None] < 0, -torch.inf).softmax(1)
    first = metadata.rotary_positions[ends] + 1 - ratio  # an entry is rotated as its first token
    vectors = transformed((values * weights).sum(1), transform, first)
    entries.pages[entries.places(rows, last // ratio)] = to_cache(vectors, entries.pages)
