"""DeepSeek's lightning indexer: a small attention's scores pick the entries for the large one.

Every tensor-parallel rank runs all of its heads, so that they all pick the same with no message.
"""

from typing import NamedTuple, Protocol

from torch import Tensor

from aserve.core.sharding import Shard
from aserve.kernels.batch import Batch
from aserve.kernels.gemm.reference import GemmInput
from aserve.kernels.norm.reference import InputForm
from aserve.kernels.vector_cache.reference import Transform, VectorCache
from aserve.layers.linear import UnpairedLinear, common_form
from aserve.layers.loader import Loader
from aserve.layers.module import Module
from aserve.layers.paged_vectors import PagedVectors
from aserve.layers.partition import Partition
from aserve.layers.rotary import Rotary
from aserve.layers.small_tensor import SmallTensor

_KEY_EPS = 1e-6  # whatever the config gives the other norms


class IndexerSizes(NamedTuple):
    hidden: int
    query_rank: int
    heads: int
    size: int
    chosen: int  # entries for each token


class IndexKeys(Protocol):
    takes: InputForm

    @property
    def rotation(self) -> Transform:
        """How its keys are rotated, and so the queries too."""

    def __call__(self, x: GemmInput, batch: Batch) -> VectorCache:
        """Add this step's keys to the cache."""


class Indexer(Module):
    def __init__(
        self, name: str, partition: Partition, sizes: IndexerSizes, keys: IndexKeys
    ) -> None:
        hidden, rank, heads, size, _ = self._sizes = sizes
        self._keys = keys
        self._queries = UnpairedLinear(f"{name}.wq_b", rank, heads * size, partition)
        self._weights = UnpairedLinear(
            f"{name}.weights_proj", hidden, heads, partition, quantizable=False
        )

    def load(self, loader: Loader) -> None:
        super().load(loader)
        self._kernels = loader.kernels
        self.takes = common_form(self._keys.takes, self._weights.takes)
        self.query_takes = self._queries.takes

    def __call__(self, x: GemmInput, low_rank_query: GemmInput, batch: Batch) -> Tensor:
        keys = self._keys(x, batch)
        queries = self._queries(low_rank_query).unflatten(1, (self._sizes.heads, -1))
        queries = self._kernels.transform_heads(queries, self._keys.rotation, keys.metadata)
        return self._kernels.choose_entries(queries, self._weights(x), keys, self._sizes.chosen)


class TokenKeys(Module):
    """V3.2's: one for each token, after a LayerNorm. Their first numbers are rotated by halves."""

    def __init__(
        self, name: str, partition: Partition, sizes: IndexerSizes, rotary: Rotary
    ) -> None:
        self._projection = UnpairedLinear(f"{name}.wk", sizes.hidden, sizes.size, partition)
        self._gain = SmallTensor(f"{name}.k_norm.weight", Shard((sizes.size,)))
        self._bias = SmallTensor(f"{name}.k_norm.bias", Shard((sizes.size,)))
        self._cache = PagedVectors(sizes.size, rotary)

    def load(self, loader: Loader) -> None:
        super().load(loader)
        self._kernels, self.takes = loader.kernels, self._projection.takes

    @property
    def rotation(self) -> Transform:
        return Transform(self._cache.angles, interleaved=False)

    def __call__(self, x: GemmInput, batch: Batch) -> VectorCache:
        cache, gain, bias = self._cache(batch), self._gain.values, self._bias.values
        transform = self.rotation._replace(eps=_KEY_EPS, weight=gain, bias=bias)
        self._kernels.write_vectors(self._projection(x), transform, cache)
        return cache
