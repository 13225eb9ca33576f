"""Attention within each input of a packed batch."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from aserve.pooling.batch import PackedBatch
from aserve.runner.device import upload

_GPU_GRAIN = 32  # a launch for every distinct length would take longer than the attention itself


class Pattern(NamedTuple):
    causal: bool = False
    reach: int | None = None  # the greatest distance from a query to its keys


class _Group(NamedTuple):
    """Inputs of about the same length, which attend in one call."""

    sources: Tensor  # [inputs, length]: the token that each slot reads
    mask: Tensor | None


class PackedAttention:
    """Made once for a step, and called by every layer that has this pattern."""

    def __init__(
        self, batch: PackedBatch, pattern: Pattern, dtype: torch.dtype, bias: Tensor | None = None
    ) -> None:
        """`bias` is [heads, positions, positions], and is added to the scores."""
        self._batch, self._pattern, self._dtype, self._bias = batch, pattern, dtype, bias
        self._groups: list[_Group] = []
        self._boundaries: Tensor | None = None

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Each is [tokens, heads, head size]. The result is [tokens, heads x head size]."""
        if (sharing := queries.shape[1] // keys.shape[1]) > 1:
            keys, values = (each.repeat_interleave(sharing, 1) for each in (keys, values))
        if self._bias is None and _flash_takes(queries):
            return self.flash(queries, keys, values).flatten(1)
        return self.grouped(queries, keys, values, _GPU_GRAIN if queries.is_cuda else 1).flatten(1)

    def flash(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        from torch.nn.attention.varlen import varlen_attn  # imports the compiler, which is slow

        batch, (causal, reach) = self._batch, self._pattern
        if self._boundaries is None:
            edges = np.append(batch.starts, len(queries)).astype(np.int32)
            self._boundaries = upload(edges, batch.device)
        longest, left = int(batch.lengths.max()), -1 if reach is None else reach
        sizes = self._boundaries, self._boundaries, longest, longest
        out = varlen_attn(queries, keys, values, *sizes, window_size=(left, 0 if causal else left))
        assert isinstance(out, Tensor)
        return out

    def grouped(self, queries: Tensor, keys: Tensor, values: Tensor, grain: int) -> Tensor:
        """One call for each length, rounded up to a multiple of `grain`."""
        if not self._groups:
            self._form_groups(grain)
        slots = []
        for sources, mask in self._groups:
            q, k, v = (each[sources].transpose(1, 2) for each in (queries, keys, values))
            causal = self._pattern.causal and mask is None
            out = F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal)
            slots.append(out.transpose(1, 2).flatten(0, 1))
        return torch.cat(slots)[self._slots]

    def _form_groups(self, grain: int) -> None:
        batch = self._batch
        rounded = -(-batch.lengths // grain) * grain
        first_slots, taken = np.empty_like(rounded), 0
        for length in np.unique(rounded).tolist():
            members = np.flatnonzero(rounded == length)
            offsets, lengths = np.arange(length), batch.lengths[members, None]
            sources = batch.starts[members, None] + np.minimum(offsets, lengths - 1)
            mask = self._mask(offsets < lengths)
            self._groups.append(_Group(upload(sources, batch.device), mask))
            first_slots[members] = taken + length * np.arange(len(members))
            taken += sources.size
        self._slots = upload(first_slots, batch.device)[batch.owners] + batch.positions

    def _mask(self, real: np.ndarray) -> Tensor | None:
        """What is added to a group's scores. `real` is [inputs, length], and false for filler."""
        (causal, reach), device, length = self._pattern, self._batch.device, real.shape[1]
        windowed = reach is not None and reach < length - 1
        if self._bias is None and not windowed and (causal or real.all()):
            return None
        allowed = torch.ones(1, 1, length, length, dtype=torch.bool, device=device)
        if reach is not None:
            allowed.triu_(-reach).tril_(reach)
        if causal:
            allowed.tril_()
        if not real.all():
            allowed = allowed & upload(real, device)[:, None, None, :]
        zero = torch.zeros((), dtype=self._dtype, device=device)
        bias = zero if self._bias is None else self._bias[:, :length, :length]
        return torch.where(allowed, bias, torch.finfo(self._dtype).min)


def _flash_takes(queries: Tensor) -> bool:
    size = queries.shape[-1]
    fits = queries.is_cuda and queries.dtype != torch.float32 and size % 8 == 0 and size <= 256
    return fits and torch.cuda.get_device_capability(queries.device) >= (8, 0)
