"""Causal attention over the paged cache."""

from collections import defaultdict
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from aserve.kernels.batch import AttentionMetadata, Piece

_GROUP_SLOTS = 4096  # gathered at once; few enough to stay in the processor's cache


class Softmax(NamedTuple):
    """Departures from the usual softmax."""

    sinks: Tensor | None = None  # for each head, in float32: a score that has no value
    cap: float | None = None  # a score s becomes cap * tanh(s / cap)
    cache_scales: Tensor | None = None  # what the cached keys and values have been divided by


def attend(
    queries: Tensor,
    cache: Tensor,
    scale: float,
    window: int | None,
    metadata: AttentionMetadata,
    softmax: Softmax | None = None,
) -> Tensor:
    """[tokens, heads, head size] in, the same out. A window counts the token itself."""
    wide, scales = queries.float(), softmax.cache_scales if softmax else None
    if scales is not None:
        wide = wide * scales[0]
    outputs = torch.empty_like(wide)
    if metadata.decodes is None:
        metadata.decodes = _group_decodes(metadata.pieces)
    for tokens, slots, mask in metadata.decodes:
        if window is not None:
            slots, mask = slots[:, :window], mask[..., :window]
        held = cache.index_select(0, slots.flatten()).float().unflatten(0, slots.shape)
        keys, values = held.permute(2, 0, 3, 1, 4)
        # The heads that share a KV head stand in for tokens, so that it is read once.
        grouped = wide.index_select(0, tokens).unflatten(1, (keys.shape[1], -1))
        if softmax is None:
            output = F.scaled_dot_product_attention(grouped, keys, values, mask, scale=scale)
        else:
            scores = (grouped @ keys.mT * scale)[..., None, :]
            output = _weigh(scores, mask[..., None, :] == 0, softmax)[..., 0, :] @ values
        outputs.index_copy_(0, tokens, output.flatten(1, 2))
    attend_prefills(wide, cache, outputs, scale, window, metadata, softmax)
    return (outputs if scales is None else outputs * scales[1]).to(queries.dtype)


def attend_prefills(
    wide: Tensor,  # the queries, in float32
    cache: Tensor,
    outputs: Tensor,
    scale: float,
    window: int | None,
    metadata: AttentionMetadata,
    softmax: Softmax | None,
) -> None:
    """Fill in the outputs of the pieces of several tokens."""
    for piece in metadata.pieces:
        if (count := piece.tokens.stop - piece.tokens.start) == 1:
            continue
        slots = piece.slots if window is None else piece.slots[-(window + count - 1) :]
        keys, values = cache.index_select(0, slots).float().permute(1, 2, 0, 3).split(1)
        before = len(slots) - count
        visible = torch.ones(count, len(slots), dtype=torch.bool, device=slots.device).tril(before)
        if (ahead := metadata.seen_ahead(window)) is not None:
            places = torch.arange(len(slots), device=slots.device)
            visible = places <= (places[before:] + ahead[piece.tokens])[:, None]
        if window is not None:
            visible = visible.triu(before - window + 1)
        by_head = wide[None, piece.tokens].transpose(1, 2)
        if softmax is None:
            output = F.scaled_dot_product_attention(
                by_head, keys, values, visible, scale=scale, enable_gqa=True
            )
        else:
            scores = by_head.unflatten(1, (keys.shape[1], -1)) @ keys[:, :, None].mT * scale
            output = (_weigh(scores, visible, softmax) @ values[:, :, None]).flatten(1, 2)
        outputs[piece.tokens] = output[0].transpose(0, 1)


def _weigh(scores: Tensor, visible: Tensor, softmax: Softmax) -> Tensor:
    """Scores are [requests, KV heads, heads of each, queries, keys]."""
    if softmax.cap is not None:
        scores = softmax.cap * torch.tanh(scores / softmax.cap)
    scores = scores.masked_fill(~visible, -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if softmax.sinks is not None:
        total = total.logaddexp(softmax.sinks.view(*scores.shape[1:3], 1, 1))
    return (scores - total).exp()


def _group_decodes(pieces: list[Piece]) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Single tokens with contexts of like length: their indices, slots (newest first) and mask."""
    alike = defaultdict(list)
    for piece in pieces:
        if piece.tokens.stop - piece.tokens.start == 1:
            alike[len(piece.slots).bit_length()].append(piece)
    groups = []
    for bits, members in alike.items():
        size = max(_GROUP_SLOTS >> bits, 1)
        for group in (members[start : start + size] for start in range(0, len(members), size)):
            slots = pad_sequence([piece.slots.flip(0) for piece in group], True, -1)
            tokens = slots.new_tensor([piece.tokens.start for piece in group]).long()
            mask = torch.where(slots < 0, -torch.inf, 0.0)[:, None, None]
            # Padding repeats a real slot, because a stale one may not be finite.
            groups.append((tokens, torch.where(slots < 0, slots[:, :1], slots), mask))
    return groups
