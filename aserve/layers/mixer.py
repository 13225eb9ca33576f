"""A mixer is a block in which tokens see earlier tokens, and which therefore needs a cache."""

from torch import Tensor

from aserve.core.cache_layout import PagedSpec
from aserve.kernels.batch import Batch
from aserve.kernels.gemm.reference import GemmInput
from aserve.kernels.norm.reference import InputForm
from aserve.layers.module import Module
from aserve.layers.rotary import Rotary


class PagedCache(Module):
    """The owner of one paged cache. Most mixers are their own; others have several as children."""

    def __init__(self, cache_spec: PagedSpec, rotary: Rotary | None) -> None:
        self.cache_spec = cache_spec
        self._rotary = rotary

    def attach(self, cache: Tensor, group: int, max_positions: int) -> None:
        """Take this layer's cache, and the index of its cache group in every `Batch`."""
        self._cache = cache
        self._group = group
        self._angles = self._rotary.table(max_positions, cache.device) if self._rotary else None

    @property
    def angles(self) -> Tensor | None:
        return self._angles


class Mixer(PagedCache):
    takes: InputForm

    def __call__(self, x: GemmInput, batch: Batch) -> Tensor:
        raise NotImplementedError
