"""Causal attention over the paged cache, one piece at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor

from aserve.kernels.batch import Batch


def attend(
    queries: Tensor, cache: Tensor, scale: float, window: int | None, batch: Batch
) -> Tensor:
    """[tokens, heads, head size] in, the same out. A window counts the token itself."""
    wide = queries.float()
    outputs = []
    for piece in batch.pieces:
        count = piece.tokens.stop - piece.tokens.start
        slots = piece.slots if window is None else piece.slots[-(window + count - 1) :]
        keys, values = cache.index_select(0, slots).float().permute(1, 2, 0, 3).split(1)
        if count == 1:
            # The heads that share a KV head stand in for tokens, so that it is read once.
            grouped = wide[piece.tokens].view(1, keys.shape[1], -1, keys.shape[3])
            output = F.scaled_dot_product_attention(grouped, keys, values, scale=scale)
            outputs.append(output.reshape(1, *wide.shape[1:]))
            continue
        before = len(slots) - count
        visible = torch.ones(count, len(slots), dtype=torch.bool, device=slots.device).tril(before)
        if window is not None:
            visible = visible.triu(before - window + 1)
        by_head = wide[None, piece.tokens].transpose(1, 2)
        output = F.scaled_dot_product_attention(
            by_head, keys, values, visible, scale=scale, enable_gqa=True
        )
        outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs).to(queries.dtype)
