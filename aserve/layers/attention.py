"""Grouped-query attention, over the whole context or a sliding window."""

from torch import Tensor

from aserve.core.cache_layout import PagedSpec
from aserve.core.sharding import scaled, split_heads
from aserve.kernels.batch import Batch
from aserve.kernels.gemm.reference import GemmInput
from aserve.kernels.rope.reference import HeadNorms
from aserve.layers.linear import ColumnParallelLinear, RowParallelLinear
from aserve.layers.loader import Loader
from aserve.layers.mixer import Mixer
from aserve.layers.norm import RMSNorm
from aserve.layers.partition import Partition
from aserve.layers.rotary import Rotary


class Attention(Mixer):
    def __init__(
        self,
        name: str,
        partition: Partition,
        rotary: Rotary,
        hidden: int,
        heads: int,
        kv_heads: int,
        *,
        window: int | None = None,
        qkv_bias: bool = False,
        output_bias: bool = False,
        qk_norm_eps: float | None = None,  # with it, each query and key head is normalized
        scale: float | None = None,  # in place of 1 / sqrt(head size)
    ) -> None:
        if heads % kv_heads:
            raise ValueError(f"{kv_heads} key/value heads do not divide {heads} attention heads")
        size = rotary.size
        own_heads, own_kv_heads = split_heads(heads, kv_heads, partition.tp)[partition.rank]
        super().__init__(PagedSpec("gqa", (2, len(own_kv_heads), size), window), rotary)
        queries = heads * size, scaled(own_heads, size)
        keys = kv_heads * size, scaled(own_kv_heads, size)
        projections = {f"{name}.q_proj": queries, f"{name}.k_proj": keys, f"{name}.v_proj": keys}
        self._qkv = ColumnParallelLinear(hidden, projections, bias=qkv_bias)
        self._qk_norms = []
        if qk_norm_eps is not None:
            self._qk_norms = [RMSNorm(f"{name}.{x}_norm", size, qk_norm_eps) for x in "qk"]
        self._output = RowParallelLinear(f"{name}.o_proj", *queries, hidden, bias=output_bias)
        self._scale = scale or size**-0.5

    def load(self, loader: Loader) -> None:
        super().load(loader)
        self.takes = self._qkv.takes
        self._kernels = loader.kernels
        self._head_norms = None
        if self._qk_norms:
            query, key = self._qk_norms
            self._head_norms = HeadNorms(query.weight, key.weight, query.eps)

    def __call__(self, x: GemmInput, batch: Batch) -> Tensor:
        return self._output(GemmInput(self.uncompiled(self._qkv(x), batch)))

    def uncompiled(self, qkv: Tensor, batch: Batch) -> Tensor:
        """Rotate, write the cache and attend."""
        kernels, cache, metadata = self._kernels, self._cache, batch.groups[self._group]
        queries = kernels.rope_write(qkv, cache, self._angles, self._head_norms, metadata)
        window = self.cache_spec.window
        return kernels.attend(queries, cache, self._scale, window, metadata).flatten(1)
