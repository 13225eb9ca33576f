"""Multi-head latent attention (MLA): all heads' keys and values come from one vector a token."""

from collections.abc import Iterator

from torch import Tensor

from aserve.core.cache_layout import PagedSpec
from aserve.core.errors import StartupError
from aserve.core.sharding import Shard, scaled, split_evenly
from aserve.kernels.batch import Batch
from aserve.kernels.gemm.reference import GemmInput
from aserve.kernels.latent_attention.reference import Latent
from aserve.kernels.norm.reference import Norm
from aserve.layers.linear import (
    ColumnParallelLinear,
    JoinedLinears,
    Linear,
    RowParallelLinear,
    UnpairedLinear,
)
from aserve.layers.loader import Loader
from aserve.layers.mixer import Mixer
from aserve.layers.module import Weight
from aserve.layers.norm import RMSNorm
from aserve.layers.partition import Partition
from aserve.layers.rotary import Rotary

_EPS = 1e-6  # of the two inner norms, whatever the config gives the others


class LatentAttention(Mixer):
    def __init__(
        self,
        name: str,
        partition: Partition,
        rotary: Rotary,
        *,
        hidden: int,
        heads: int,
        query_rank: int | None,  # None where queries are projected directly
        kv_rank: int,
        key_size: int,  # without the rotated part
        value_size: int,
        scale: float,
        interleaved: bool,
    ) -> None:
        self._cached = kv_rank + rotary.size
        super().__init__(PagedSpec("mla", (1, 1, self._cached), None), rotary)
        own = split_evenly(heads, partition.tp)[partition.rank]

        def by_head(size: int) -> tuple[int, range]:
            return heads * size, scaled(own, size)

        queries = by_head(key_size + rotary.size)
        down = [
            ColumnParallelLinear(hidden, {f"{name}.q_proj": queries})
            if query_rank is None
            else UnpairedLinear(f"{name}.q_a_proj", hidden, query_rank, partition),
            UnpairedLinear(f"{name}.kv_a_proj_with_mqa", hidden, self._cached, partition),
        ]
        self._down = JoinedLinears(down, partition)
        self._query_up = None
        if query_rank is not None:
            self._query_norm = RMSNorm(f"{name}.q_a_layernorm", query_rank, _EPS)
            self._query_up = ColumnParallelLinear(query_rank, {f"{name}.q_b_proj": queries})
        self._kv_norm = RMSNorm(f"{name}.kv_a_layernorm", kv_rank, _EPS)
        size, span = by_head(key_size + value_size)
        self._kv_up = Weight(f"{name}.kv_b_proj.weight", Shard((size, kv_rank), 0, (span,)))
        self._output = RowParallelLinear(f"{name}.o_proj", *by_head(value_size), hidden, bias=False)
        self._sizes = rotary.size, kv_rank, key_size, value_size
        self._scale, self._interleaved = scale, interleaved

    def weights(self) -> Iterator[Weight]:
        yield from super().weights()
        yield self._kv_up

    def load(self, loader: Loader) -> None:
        if loader.checkpoint.device.type == "cuda":
            _refuse_odd_sizes(*self._sizes)
        super().load(loader)
        self.takes = self._down.takes
        self._kernels = loader.kernels
        _, kv_rank, key_size, value_size = self._sizes
        up = loader.read_dequantized(self._kv_up).view(-1, key_size + value_size, kv_rank)
        norm = Norm(self._kv_norm.weight, _EPS)
        self._latent = Latent(up, key_size, norm, self._scale, self._interleaved)

    @property
    def first_linear(self) -> Linear | None:
        return self._down.only

    def __call__(self, x: GemmInput, batch: Batch) -> Tensor:
        queries, compressed = self._project_down(x)
        if self._query_up is not None:
            normed = self._query_norm.normalize(queries.contiguous(), self._query_up.takes)
            queries = self._query_up(normed)
        return self._output(GemmInput(self.uncompiled(queries, compressed, batch)))

    def _project_down(self, x: GemmInput) -> tuple[Tensor, Tensor]:
        both = self._down(x)
        return both[:, : -self._cached], both[:, -self._cached :]

    def uncompiled(self, queries: Tensor, compressed: Tensor, batch: Batch) -> Tensor:
        """Rotate, write the cache and attend."""
        assert self._angles is not None
        return self._kernels.attend_latent(
            queries, compressed, self._cache, self._angles, self._latent, batch.groups[self._group]
        )


def _refuse_odd_sizes(*sizes: int) -> None:
    if any(size < 16 or size.bit_count() != 1 for size in sizes):
        raise StartupError(
            "On a GPU, latent attention needs qk_rope_head_dim, kv_lora_rank, qk_nope_head_dim and "
            f"v_head_dim to be powers of two from 16 on, not {sizes}. Use device=cpu."
        )
