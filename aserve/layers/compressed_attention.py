"""DeepSeek V4's attention: one softmax over a sliding window, compressed entries and a sink.

All heads share one vector an entry, as key and as value. That vector is rotated, so the output is
rotated back. The output then passes through a low-rank projection for each group of heads.
"""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from aserve.core.sharding import Shard, scaled, split_heads
from aserve.kernels.batch import Batch
from aserve.kernels.gemm.reference import FP8, GemmInput, Matrix, dequantize
from aserve.kernels.sparse_attention.reference import Context, Heads
from aserve.kernels.vector_cache.reference import Transform
from aserve.layers.compressor import Compressor
from aserve.layers.indexer import Indexer
from aserve.layers.linear import (
    ColumnParallelLinear,
    JoinedLinears,
    RowParallelLinear,
    UnpairedLinear,
    common_form,
)
from aserve.layers.loader import Loader
from aserve.layers.module import Module, Weight
from aserve.layers.norm import RMSNorm
from aserve.layers.paged_vectors import PagedVectors
from aserve.layers.partition import Partition
from aserve.layers.rotary import Rotary
from aserve.layers.small_tensor import SmallTensor


class CompressedSizes(NamedTuple):
    hidden: int
    heads: int
    size: int
    query_rank: int
    groups: int  # of heads, in the output projection
    output_rank: int  # of each group
    window: int


class CompressedAttention(Module):
    def __init__(
        self,
        name: str,
        partition: Partition,
        rotary: Rotary,
        sizes: CompressedSizes,
        eps: float,
        compressor: Compressor | None,  # without it, there is only the window
        indexer: Indexer | None,  # without it, a token attends to every entry
    ) -> None:
        hidden, heads, size, query_rank, groups, rank, window = self._sizes = sizes
        if heads % groups:
            raise ValueError(f"o_groups={groups} does not divide {heads} attention heads")
        # A rank takes whole groups. Ranks that outnumber them hold copies, and split `wo_b`.
        projected, own = split_heads(groups * rank, groups, partition.tp)[partition.rank]
        own_heads, own_ranks = scaled(own, heads // groups), scaled(own, rank)
        down = {"wq_a": query_rank, "wkv": size}.items()
        self._down = JoinedLinears(
            [UnpairedLinear(f"{name}.{x}", hidden, n, partition) for x, n in down], partition
        )
        self._query_norm = RMSNorm(f"{name}.q_norm", query_rank, eps)
        queries = {f"{name}.wq_b": (heads * size, scaled(own_heads, size))}
        self._query_up = ColumnParallelLinear(query_rank, queries)
        self._gain = SmallTensor(f"{name}.kv_norm.weight", Shard((size,)))
        self._recent = PagedVectors(size, rotary, window=window)
        self._compressor, self._indexer = compressor, indexer
        self._sinks = SmallTensor(f"{name}.attn_sink", Shard((heads,), 0, (own_heads,)))
        grouped = Shard((groups * rank, heads // groups * size), 0, (own_ranks,))
        self._grouped = GroupedLinear(Weight(f"{name}.wo_a.weight", grouped, True), len(own))
        self._output = RowParallelLinear(
            f"{name}.wo_b", groups * rank, projected, hidden, bias=False
        )
        self._projected = slice(projected.start - own_ranks.start, projected.stop - own_ranks.start)
        self._unrotated, self._eps = size - rotary.size, eps

    def load(self, loader: Loader) -> None:
        super().load(loader)
        self._kernels, indexer = loader.kernels, self._indexer
        readers = self._down, self._compressor, indexer
        self.takes = common_form(*(each.takes for each in readers if each))
        forms = [self._query_up.takes, *([indexer.query_takes] if indexer else [])]
        self._query_form = common_form(*forms)

    def __call__(self, x: GemmInput, batch: Batch) -> Tensor:
        low_rank, shared = self._down(x).split([self._sizes.query_rank, self._sizes.size], dim=1)
        query = self._query_norm.normalize(low_rank.contiguous(), self._query_form)
        attended = self.uncompiled(x, query, shared, batch)
        return self._output(GemmInput(self._grouped(attended)[:, self._projected].contiguous()))

    def uncompiled(self, x: GemmInput, query: GemmInput, shared: Tensor, batch: Batch) -> Tensor:
        kernels, size, recent = self._kernels, self._sizes.size, self._recent(batch)
        rotation = Transform(self._recent.angles, self._unrotated)
        self._write(shared, batch)
        contexts = [Context(recent, self._sizes.window)]
        if self._compressor is not None:
            entries = self._compressor(x, batch)
            chosen = None if self._indexer is None else self._indexer(x, query, batch)
            contexts.append(Context(entries, chosen=chosen))
        queries = self._query_up(query).unflatten(1, (-1, size))
        queries = kernels.transform_heads(
            queries, rotation._replace(eps=self._eps), recent.metadata
        )
        heads = Heads(size, size**-0.5, self._sinks.values, rotation._replace(inverse=True))
        return kernels.attend_sparse(queries, contexts, heads)

    def write_cache(self, x: GemmInput, batch: Batch) -> None:
        """Store what these inputs give the window, and attend to nothing."""
        self._write(self._down(x)[:, self._sizes.query_rank :], batch)

    def _write(self, shared: Tensor, batch: Batch) -> None:
        angles, gain = self._recent.angles, self._gain.values
        transform = Transform(angles, self._unrotated, eps=self._eps, weight=gain)
        self._kernels.write_vectors(shared, transform, self._recent(batch))


class GroupedLinear(Module):
    """A block-diagonal linear. As in the makers' code, its inputs are never quantized."""

    def __init__(self, weight: Weight, groups: int) -> None:
        self._declared, self._groups = weight, groups

    def weights(self) -> Iterator[Weight]:
        yield self._declared

    def load(self, loader: Loader) -> None:
        matrix = loader.read_matrix(self._declared)
        if matrix.values.dtype != FP8:  # its kernels take no other quantized format
            matrix = Matrix.plain(dequantize(matrix).to(matrix.dtype))
        self._kernels, self._matrix = loader.kernels, loader.finish(matrix)

    def __call__(self, x: Tensor) -> Tensor:
        return self.uncompiled(x.view(len(x), self._groups, -1))

    def uncompiled(self, x: Tensor) -> Tensor:
        return self._kernels.multiply_by_group(x, self._matrix)
