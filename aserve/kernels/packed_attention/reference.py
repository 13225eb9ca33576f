"""Inputs of the same length attend in one call."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor


class Pattern(NamedTuple):
    causal: bool = False
    reach: int | None = None  # the greatest distance from a query to its keys


def attend_packed(
    q: Tensor, k: Tensor, v: Tensor, lengths: np.ndarray, pattern: Pattern, bias: Tensor | None
) -> Tensor:
    """Each of the three is [tokens, heads, head size]. `bias` is [heads, queries, keys]."""
    out, starts = q.new_empty(q.shape), lengths.cumsum() - lengths
    for length in np.unique(lengths).tolist():
        tokens = torch.from_numpy(starts[lengths == length, None] + np.arange(length))
        mask = None if bias is None else bias[None, :, :length, :length]
        if mask is not None or (pattern.reach is not None and pattern.reach < length - 1):
            reach = length if pattern.reach is None else pattern.reach
            seen = q.new_ones(length, length, dtype=torch.bool).triu_(-reach)
            seen.tril_(0 if pattern.causal else reach)
            mask = seen if mask is None else mask.where(seen, -torch.inf)
        queries, keys, values = (each[tokens].transpose(1, 2) for each in (q, k, v))
        out[tokens] = F.scaled_dot_product_attention(
            queries, keys, values, mask, is_causal=pattern.causal and mask is None, enable_gqa=True
        ).transpose(1, 2)
    return out
