"""Mamba-2 and Gated DeltaNet, as one recurrence. Each head has a state S of [value size, key size].

S <- exp(-rate * step) * S + u k^T,  y = S q,  where step = softplus(gate + bias)

Mamba-2:   u = step * v, and y also gets skip * v. Its x, B and C are v, k and q here.
DeltaNet:  u = beta * (v - S k) with S already decayed, beta = sigmoid(a second gate),
           and y is divided by sqrt(key size).
"""

from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from aserve.kernels.batch import StateCache, StateMetadata


class Recurrence(NamedTuple):
    """The tensors have a float32 for each head."""

    groups: int  # of heads that share keys and queries
    rate: Tensor
    bias: Tensor
    skip: Tensor | None  # Mamba-2 has it, and DeltaNet does not


def recur(mixed: Tensor, rule: Recurrence, cache: StateCache, metadata: StateMetadata) -> Tensor:
    """`mixed` has each token's values, keys, queries and gates. Returns [tokens, values]."""
    _, heads, value_size, _ = cache.states.shape
    out, size = mixed.new_zeros(len(mixed), heads * value_size), metadata.page_size
    pieces = metadata.pieces[: int(metadata.counts[1])].tolist()
    for (token, row, count, absorbs), absorbed in zip(
        pieces, metadata.absorbed.tolist(), strict=False
    ):
        start = int(metadata.positions[token])
        first, end, inputs = min(absorbed, start), start + absorbs, mixed[token : token + count]
        state = cache.states[row] if absorbed else torch.zeros_like(cache.states[row])
        if first < start:
            assert cache.drafts is not None
            accepted = torch.arange(first, start, device=mixed.device) % cache.drafts.shape[1]
            inputs = torch.cat([cache.drafts[row, accepted], inputs])
        outputs = []
        cuts = {first, end, start + count, *range(first - first % size + size, end, size)}
        for begin, stop in pairwise(sorted(cuts)):
            part = inputs[begin - first : stop - first].float()
            output, state = _scan(part, state, rule, repeated=stop <= absorbed)
            outputs.append(output)
            if (
                stop <= end
                and stop % size == 0
                and (slot := metadata.snapshots[row, begin // size])
            ):
                cache.states[slot] = state
            if stop == end:
                cache.states[row] = state
        out[token : token + count] = torch.cat(outputs)[-count:]
    return out


def _scan(
    inputs: Tensor, state: Tensor, rule: Recurrence, *, repeated: bool
) -> tuple[Tensor, Tensor]:
    """A run of tokens at once: their outputs, and the state after them.

    A `repeated` token is in the state already, and only reads it.
    """
    heads, value_size, key_size = state.shape
    widths = [heads * value_size, *[rule.groups * key_size] * 2]
    *channels, gates = inputs.split([*widths, inputs.shape[1] - sum(widths)], dim=1)
    values = channels[0].unflatten(1, (heads, -1)).transpose(0, 1)  # all are [heads, tokens, size]
    keys, queries = (
        each.unflatten(1, (rule.groups, -1))
        .transpose(0, 1)
        .repeat_interleave(heads // rule.groups, 0)
        for each in channels[1:]
    )
    step = F.softplus(gates[:, :heads] + rule.bias).T[:, :, None] * (not repeated)
    fallen = -(step * rule.rate[:, None, None]).cumsum(1)  # the log of the decay up to each token
    between = (fallen - fallen.mT).clamp(max=0).exp().tril()
    if rule.skip is not None:
        updates = step * values
    else:
        beta = gates[:, heads:].sigmoid().T[:, :, None] * (not repeated)
        # Each update corrects what the earlier ones have written, which is a triangular system.
        overlaps, wanted = (
            beta * between * (keys @ keys.mT),
            values - fallen.exp() * (keys @ state.mT),
        )
        updates = torch.linalg.solve_triangular(
            overlaps, beta * wanted, upper=False, unitriangular=True
        )
    out = fallen.exp() * (queries @ state.mT) + (between * (queries @ keys.mT)) @ updates
    out = out * key_size**-0.5 if rule.skip is None else out + rule.skip[:, None, None] * values
    state = fallen[:, -1:].exp() * state + (updates * between[:, -1, :, None]).mT @ keys
    return out.transpose(0, 1).flatten(1), state
