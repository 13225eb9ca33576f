"""All heads share one vector an entry. It is the key, and its first numbers are also the value."""

from typing import NamedTuple

import torch
from torch import Tensor

from aserve.kernels.vector_cache.reference import Transform, VectorCache, pieces, transform_heads


class Context(NamedTuple):
    """Some of a cache's entries for each token: by default, all that it sees."""

    cache: VectorCache
    window: int | None = None  # only so many of the latest
    chosen: Tensor | None = None  # only these, as `choose_entries` lists them


class Heads(NamedTuple):
    """How the heads weigh entries, and what they give."""

    values: int  # numbers of an entry that are its value
    scale: float
    sinks: Tensor | None = None
    after: Transform | None = None  # of the outputs


def attend_sparse(queries: Tensor, contexts: list[Context], heads: Heads) -> Tensor:
    """One softmax spans one or two contexts. [tokens, heads, size] in, `values` a head out."""
    (values, scale, sinks, after), metadata = heads, contexts[0].cache.metadata
    outputs = queries.new_empty(*queries.shape[:2], values)
    for row, tokens, positions in pieces(metadata):
        parts = [_gather(context, row, tokens, positions) for context in contexts]
        keys = torch.cat([keys for keys, _ in parts])
        seen = torch.cat([seen for _, seen in parts], dim=1)
        scores = (queries[tokens].float() @ keys.T * scale).masked_fill_(~seen[:, None], -torch.inf)
        total = scores.logsumexp(-1, keepdim=True)
        if sinks is not None:
            total = total.logaddexp(sinks[:, None])
        outputs[tokens] = (scores - total).exp() @ keys[:, :values]
    return outputs if after is None else transform_heads(outputs, after, metadata)


def _gather(context: Context, row: int, tokens: slice, positions: Tensor) -> tuple[Tensor, Tensor]:
    """The entries that any of these tokens attends to, and which token attends to which."""
    cache, window, chosen = context
    if chosen is not None:
        entries, places = chosen[tokens].unique(return_inverse=True)
        seen = places.new_zeros(len(places), len(entries), dtype=torch.bool)
        real = entries >= 0
        return cache.read(row, entries[real]), seen.scatter_(1, places, True)[:, real]
    ends = (positions[:, None] + 1) // cache.ratio
    starts = (ends - window).clamp(min=0) if window else torch.zeros_like(ends)
    entries = torch.arange(int(starts.min()), int(ends.max()), device=ends.device)
    return cache.read(row, entries), (entries >= starts) & (entries < ends)
