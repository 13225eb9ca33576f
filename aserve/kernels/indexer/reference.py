"""Score every visible entry by sum over heads of weight * relu(query . key), and keep the best."""

import torch
from torch import Tensor

from aserve.kernels.vector_cache.reference import VectorCache, pieces


def choose_entries(queries: Tensor, weights: Tensor, keys: VectorCache, most: int) -> Tensor:
    """[tokens, most] entries in rising order, and then -1. Of equal scores, the earlier wins.

    Queries are [tokens, heads, size]. Constant factors change no choice, and are left out.
    """
    chosen = queries.new_full((len(queries), most), -1, dtype=torch.int32)
    for row, tokens, positions in pieces(keys.metadata):
        visible = (positions[:, None] + 1) // keys.ratio
        entries = torch.arange(int(visible.max()), device=queries.device)
        best = entries.expand(len(visible), -1)
        if len(entries) > most:
            matches = (queries[tokens].float() @ keys.read(row, entries).T).relu_()
            scores = (weights[tokens, None].float() @ matches)[:, 0]
            scores.masked_fill_(entries >= visible, -torch.inf)
            best = scores.argsort(dim=1, descending=True, stable=True)[:, :most].sort().values
        chosen[tokens, : best.shape[1]] = torch.where(best < visible, best, -1).int()
    return chosen
