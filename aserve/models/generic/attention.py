"""Paged attention behind transformers' attention interface."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from aserve.core.cache_layout import PagedSpec
from aserve.kernels.attention.reference import Softmax
from aserve.kernels.batch import Batch
from aserve.layers.loader import Loader
from aserve.layers.mixer import PagedCache
from aserve.models.generic.shares import Share


class AttentionSizes(NamedTuple):
    heads: int
    kv_heads: int
    size: int  # of a key or a value, whichever is larger
    window: int | None


class PagedAttention(PagedCache):
    def __init__(self, sizes: AttentionSizes, share: Share | None = None) -> None:
        self._sizes = sizes
        self._own, self._own_kv = share.spans if share else map(range, sizes[:2])
        super().__init__(PagedSpec("gqa", (2, len(self._own_kv), sizes.size), sizes.window), None)

    def load(self, loader: Loader) -> None:
        self._kernels = loader.kernels

    def __call__(
        self, batch: Batch, q: Tensor, k: Tensor, v: Tensor, settings: dict[str, Any]
    ) -> Tensor:
        """[tokens, heads, 1, size] in, already rotated, and [tokens, 1, heads, size] out."""
        own, metadata, size = self._own, batch.groups[self._group], self._sizes.size
        parts = []
        for x, span in (q, own), (k, self._own_kv), (v, self._own_kv):
            x = x[:, span.start : span.stop, 0].to(v.dtype)
            parts.append(x if x.shape[2] == size else F.pad(x, (0, size - x.shape[2])))
        fused = torch.cat(parts, dim=1).flatten(1)
        queries = self._kernels.rope_write(fused, self._cache, None, None, metadata, None)
        sinks, cap, softmax = settings.get("s_aux"), settings.get("softcap"), None
        if sinks is not None or cap:
            softmax = Softmax(None if sinks is None else sinks[own.start : own.stop].float(), cap)
        scale = settings.get("scaling") or q.shape[3] ** -0.5
        out = self._kernels.attend(
            queries, self._cache, scale, self.cache_spec.window, metadata, softmax
        )[:, None, :, : v.shape[3]]
        if len(own) < self._sizes.heads:
            out = F.pad(out, (0, 0, own.start, self._sizes.heads - own.stop))
        return out.contiguous()
