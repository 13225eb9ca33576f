"""Grouped-query attention, over the whole context or a sliding window."""

from collections.abc import Iterator

import torch
from torch import Tensor

from aserve.core.cache_layout import PagedSpec
from aserve.core.sharding import Shard, scaled, shifted, split_heads
from aserve.kernels.attention.reference import Softmax
from aserve.kernels.batch import AttentionMetadata, Batch
from aserve.kernels.gemm.reference import GemmInput
from aserve.kernels.rope.reference import HeadNorms
from aserve.layers.cache_scales import read_cache_scales
from aserve.layers.linear import ColumnParallelLinear, Linear, Outputs, RowParallelLinear
from aserve.layers.loader import Loader
from aserve.layers.mixer import Mixer
from aserve.layers.module import Module, Weight
from aserve.layers.norm import NormConfig, RMSNorm
from aserve.layers.partition import Partition
from aserve.layers.rotary import Rotary


class Attention(Mixer):
    cache_scales: Tensor | None = None

    def __init__(
        self,
        name: str,
        partition: Partition,
        rotary: Rotary | None,  # it may turn just the first part of each head
        hidden: int,
        heads: int,
        kv_heads: int,
        *,
        head_size: int | None = None,  # by default the rotary's size
        inputs: int | None = None,  # the width of the input, if it is not `hidden`
        window: int | None = None,
        qkv_bias: bool = False,
        output_bias: bool = False,
        qk_norm: NormConfig | None = None,  # with it, each query and key head is normalized
        scale: float | None = None,  # in place of 1 / sqrt(head size)
        output_gate: bool = False,  # in q_proj, each head is followed by the logits of its gate
        value_norm: bool = False,  # whether values are normalized like keys, but with no weight
        values_from_keys: bool = False,  # whether k_proj serves as v_proj too
        sinks: bool = False,
        soft_cap: float | None = None,
    ) -> None:
        if heads % kv_heads:
            raise ValueError(f"{kv_heads} key/value heads do not divide {heads} attention heads")
        if window is not None and window < 1:
            raise ValueError(f"sliding_window is {window}, and must be at least 1 or null")
        size = head_size or (rotary.size if rotary else hidden // heads)
        own_heads, own_kv_heads = split_heads(heads, kv_heads, partition.tp)[partition.rank]
        super().__init__(PagedSpec("gqa", (2, len(own_kv_heads), size), window), rotary)
        width, own = heads * size, scaled(own_heads, size)
        queries, gates = Outputs(f"{name}.q_proj", width, (own,)), []
        if output_gate:
            spans = tuple(shifted(range(size), 2 * head * size) for head in own_heads)
            queries = queries._replace(size=2 * width, spans=spans)
            gates = [queries._replace(spans=tuple(shifted(span, size) for span in spans))]
        own_keys = (scaled(own_kv_heads, size),)
        sources = "kk" if values_from_keys else "kv"
        keys_values = [Outputs(f"{name}.{x}_proj", kv_heads * size, own_keys) for x in sources]
        fused = [queries, *keys_values, *gates]
        self._qkv = ColumnParallelLinear(inputs or hidden, fused, bias=qkv_bias)
        self._gate_width = len(own) if output_gate else 0
        self._qk_norms = []
        if qk_norm is not None:
            self._qk_norms = [RMSNorm(f"{name}.{x}_norm", size, *qk_norm) for x in "qk"]
        self._output = RowParallelLinear(f"{name}.o_proj", width, own, hidden, bias=output_bias)
        self._scale = scale or size**-0.5
        self._value_norm, self._soft_cap = value_norm, soft_cap
        self._sinks = Weight(f"{name}.sinks", Shard((heads,), 0, (own_heads,))) if sinks else None
        self._name, self._fp8_cache = name, partition.fp8_cache
        self.query_outputs, self.key_value_outputs = queries, keys_values

    def weights(self) -> Iterator[Weight]:
        yield from super().weights()
        if self._sinks is not None:
            yield self._sinks

    def load(self, loader: Loader) -> None:
        super().load(loader)
        self.takes = self._qkv.takes
        self._kernels = loader.kernels
        self._head_norms = None
        if self._qk_norms:
            query, key = self._qk_norms
            ones = torch.ones_like(key.weight) if self._value_norm else None
            self._head_norms = HeadNorms(query.weight, key.weight, query.eps, ones)
        scales = read_cache_scales(loader.checkpoint, self._name) if self._fp8_cache else None
        self.cache_scales, sinks = scales, None
        if self._sinks is not None:
            sinks = loader.checkpoint.read_as(self._sinks.name, self._sinks.shard, torch.float32)
        self._softmax = None
        if self._soft_cap or sinks is not None or scales is not None:
            self._softmax = Softmax(sinks, self._soft_cap or None, scales)

    @property
    def first_linear(self) -> Linear:
        return self._qkv

    def __call__(self, x: GemmInput, batch: Batch) -> Tensor:
        qkv = self._qkv(x)
        if not self._gate_width:
            return self._output(GemmInput(self.uncompiled(qkv, batch)))
        qkv, gate = qkv[:, : -self._gate_width], qkv[:, -self._gate_width :]
        gated = self._kernels.sigmoid_gate(self.uncompiled(qkv, batch), gate)
        return self._output(GemmInput(gated))

    def uncompiled(self, qkv: Tensor, batch: Batch) -> Tensor:
        """Rotate, write the cache and attend."""
        metadata, few = batch.groups[self._group], self._kernels.few_tokens
        if few is not None and metadata.decodes_one_token:
            return few.attend(
                qkv, self._cache, self._angles, self._head_norms, self._scale,
                self.cache_spec.window, metadata, self._softmax,
            )  # fmt: skip
        return self._attend(self._rope_write(qkv, metadata), metadata)

    def write_cache(self, keys_values: Tensor, batch: Batch) -> None:
        """Store what `key_value_outputs` gave for some inputs, and attend to nothing."""
        self._rope_write(keys_values, batch.groups[self._group])

    def attend_again(self, queries: Tensor, norm: RMSNorm, batch: Batch) -> Tensor:
        """Attend with a later layer's queries, to the cache as this step has left it."""
        assert self._angles is not None
        metadata, norms = batch.groups[self._group], HeadNorms(norm.weight, norm.weight, norm.eps)
        heads = queries.unflatten(1, (-1, self._cache.shape[-1]))
        return self._attend(
            self._kernels.rope_queries(heads, self._angles, norms, metadata), metadata
        )

    def _rope_write(self, qkv: Tensor, metadata: AttentionMetadata) -> Tensor:
        return self._kernels.rope_write(
            qkv, self._cache, self._angles, self._head_norms, metadata, self.cache_scales
        )

    def _attend(self, queries: Tensor, metadata: AttentionMetadata) -> Tensor:
        window, softmax = self.cache_spec.window, self._softmax
        out = self._kernels.attend(queries, self._cache, self._scale, window, metadata, softmax)
        return out.flatten(1)


class CacheSharingAttention(Module):
    """Attention with queries of its own, to the keys and values of an earlier layer."""

    def __init__(
        self, name: str, source: Attention, hidden: int, norm: NormConfig, *, bias: bool
    ) -> None:
        self.source = source
        _, width, (own,) = queries = source.query_outputs._replace(name=f"{name}.q_proj")
        self._query = ColumnParallelLinear(hidden, [queries], bias=bias)
        self._norm = RMSNorm(f"{name}.q_norm", source.cache_spec.slot[-1], *norm)
        self._output = RowParallelLinear(f"{name}.o_proj", width, own, hidden, bias=bias)

    def children(self) -> Iterator[Module]:
        return (child for child in super().children() if child is not self.source)

    def load(self, loader: Loader) -> None:
        super().load(loader)
        self.takes = self._query.takes

    def __call__(self, x: GemmInput, batch: Batch) -> Tensor:
        return self._output(GemmInput(self.uncompiled(self._query(x), batch)))

    def uncompiled(self, queries: Tensor, batch: Batch) -> Tensor:
        return self.source.attend_again(queries, self._norm, batch)
