"""A paged cache of one vector an entry, for layers that keep several caches."""

import torch
from torch import Tensor

from aserve.core.cache_layout import PagedSpec
from aserve.kernels.batch import Batch
from aserve.kernels.vector_cache.reference import VectorCache
from aserve.layers.mixer import PagedCache
from aserve.layers.rotary import Rotary


class PagedVectors(PagedCache):
    def __init__(
        self,
        size: int,
        rotary: Rotary | None = None,
        *,
        window: int | None = None,
        ratio: int = 1,  # tokens to an entry
        bf16_in_fp8: bool = False,  # the cache is FP8, and these vectors take two bytes a number
    ) -> None:
        super().__init__(PagedSpec("vectors", (size * (1 + bf16_in_fp8),), window, ratio), rotary)
        self._bf16_in_fp8 = bf16_in_fp8

    def attach(self, cache: Tensor, group: int, max_positions: int) -> None:
        held = cache.view(torch.bfloat16) if self._bf16_in_fp8 else cache
        super().attach(held, group, max_positions)

    @property
    def angles(self) -> Tensor:
        assert self._angles is not None
        return self._angles

    def __call__(self, batch: Batch) -> VectorCache:
        return VectorCache(self._cache, self.cache_spec.tokens_per_slot, batch.groups[self._group])
