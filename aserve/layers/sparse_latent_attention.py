"""DeepSeek V3.2's attention: latent attention to only the tokens that an indexer picks.

No two tokens attend to the same latents, so prefills too project their queries into the latent
space, and never expand the context to keys and values.
"""

from typing import Any

import torch
from torch import Tensor

from aserve.core.cache_layout import PagedSpec
from aserve.kernels.batch import Batch
from aserve.kernels.gemm.reference import GemmInput
from aserve.kernels.sparse_attention.reference import Context, Heads
from aserve.kernels.vector_cache.reference import Transform, VectorCache
from aserve.layers.indexer import Indexer
from aserve.layers.latent_attention import LatentAttention
from aserve.layers.linear import common_form
from aserve.layers.loader import Loader


class SparseLatentAttention(LatentAttention):
    def __init__(self, *arguments: Any, indexer: Indexer, **sizes: Any) -> None:
        super().__init__(*arguments, **sizes)
        self.cache_spec = PagedSpec("vectors", (self._cached,), None)
        self._indexer = indexer

    def load(self, loader: Loader) -> None:
        super().load(loader)
        self.takes = common_form(self.takes, self._indexer.takes)

    def __call__(self, x: GemmInput, batch: Batch) -> Tensor:
        assert self._query_up is not None
        low_rank, compressed = self._project_down(x)
        form = common_form(self._query_up.takes, self._indexer.query_takes)
        normed = self._query_norm.normalize(low_rank.contiguous(), form)
        return self._output(GemmInput(self.uncompiled(x, normed, compressed, batch)))

    def uncompiled(  # type: ignore[override]
        self, x: GemmInput, query: GemmInput, compressed: Tensor, batch: Batch
    ) -> Tensor:
        assert self._query_up is not None
        kernels, (up, key_size, norm, scale, interleaved) = self._kernels, self._latent
        (heads, _, rank), metadata = up.shape, batch.groups[self._group]
        cache, rotation = (
            VectorCache(self._cache, 1, metadata),
            Transform(self._angles, rank, interleaved),
        )
        kernels.write_vectors(
            compressed, rotation._replace(eps=norm.eps, weight=norm.weight), cache
        )
        context = Context(cache, chosen=self._indexer(x, query, batch))
        queries = self._query_up(query).unflatten(1, (heads, -1))
        absorbed = torch.einsum("thk,hkr->thr", queries[..., :key_size], up[:, :key_size])
        absorbed = torch.cat([absorbed, queries[..., key_size:]], dim=2)
        absorbed = kernels.transform_heads(absorbed, rotation, metadata)
        mixed = kernels.attend_sparse(absorbed, [context], Heads(rank, scale))
        return torch.einsum("thr,hvr->thv", mixed, up[:, key_size:]).flatten(1)
