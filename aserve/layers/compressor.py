"""DeepSeek V4's compressor: each group of tokens is pooled into one cache entry.

A group may span steps, so its tokens' values and logits wait in a paged cache with a short window.
They are then subject to prefix reuse, preemption and rejected drafts like any keys and values.
"""

from aserve.core.sharding import Shard
from aserve.kernels.batch import Batch
from aserve.kernels.gemm.reference import GemmInput
from aserve.kernels.vector_cache.reference import Transform, VectorCache
from aserve.layers.linear import JoinedLinears, UnpairedLinear
from aserve.layers.loader import Loader
from aserve.layers.module import Module
from aserve.layers.paged_vectors import PagedVectors
from aserve.layers.partition import Partition
from aserve.layers.rotary import Rotary
from aserve.layers.small_tensor import SmallTensor


class Compressor(Module):
    def __init__(
        self,
        name: str,
        partition: Partition,
        rotary: Rotary,
        *,
        hidden: int,
        size: int,
        ratio: int,
        overlaps: bool,  # whether an entry also pools the group before its own
        eps: float,
    ) -> None:
        groups = 1 + overlaps
        parts = [
            UnpairedLinear(f"{name}.{part}", hidden, groups * size, partition, quantizable=False)
            for part in ("wkv", "wgate")
        ]
        self._projection = JoinedLinears(parts, partition)
        self._bias = SmallTensor(f"{name}.ape", Shard((ratio, groups * size)))
        self._gain = SmallTensor(f"{name}.norm.weight", Shard((size,)))
        # FP8 is too coarse for logits, whose errors the softmax would magnify.
        self._inputs = PagedVectors(
            2 * groups * size, window=groups * ratio, bf16_in_fp8=partition.fp8_cache
        )
        self._entries = PagedVectors(size, rotary, ratio=ratio)
        self._unrotated, self._eps = size - rotary.size, eps

    def load(self, loader: Loader) -> None:
        super().load(loader)
        self._kernels, self.takes = loader.kernels, self._projection.takes

    @property
    def rotation(self) -> Transform:
        return Transform(self._entries.angles, self._unrotated)

    def __call__(self, x: GemmInput, batch: Batch) -> VectorCache:
        """The entries, with those that this step completes."""
        inputs, entries = self._inputs(batch), self._entries(batch)
        transform = self.rotation._replace(eps=self._eps, weight=self._gain.values)
        self._kernels.compress(self._projection(x), inputs, self._bias.values, transform, entries)
        return entries
