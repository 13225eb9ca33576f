"""Grouped-query attention, over the whole context or a sliding window."""

from torch import Tensor

from aserve.core.cache_layout import PagedSpec
from aserve.core.sharding import scaled, shifted, split_heads
from aserve.kernels.batch import Batch
from aserve.kernels.gemm.reference import GemmInput
from aserve.kernels.rope.reference import HeadNorms
from aserve.layers.linear import ColumnParallelLinear, Outputs, RowParallelLinear
from aserve.layers.loader import Loader
from aserve.layers.mixer import Mixer
from aserve.layers.norm import NormConfig, RMSNorm
from aserve.layers.partition import Partition
from aserve.layers.rotary import Rotary


class Attention(Mixer):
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
        window: int | None = None,
        qkv_bias: bool = False,
        output_bias: bool = False,
        qk_norm: NormConfig | None = None,  # with it, each query and key head is normalized
        scale: float | None = None,  # in place of 1 / sqrt(head size)
        output_gate: bool = False,  # in q_proj, each head is followed by the logits of its gate
    ) -> None:
        if heads % kv_heads:
            raise ValueError(f"{kv_heads} key/value heads do not divide {heads} attention heads")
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
        keys_values = [Outputs(f"{name}.{x}_proj", kv_heads * size, own_keys) for x in "kv"]
        self._qkv = ColumnParallelLinear(hidden, [queries, *keys_values, *gates], bias=qkv_bias)
        self._gate_width = len(own) if output_gate else 0
        self._qk_norms = []
        if qk_norm is not None:
            self._qk_norms = [RMSNorm(f"{name}.{x}_norm", size, *qk_norm) for x in "qk"]
        self._output = RowParallelLinear(f"{name}.o_proj", width, own, hidden, bias=output_bias)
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
        qkv = self._qkv(x)
        if not self._gate_width:
            return self._output(GemmInput(self.uncompiled(qkv, batch)))
        qkv, gate = qkv[:, : -self._gate_width], qkv[:, -self._gate_width :]
        gated = self._kernels.sigmoid_gate(self.uncompiled(qkv, batch), gate)
        return self._output(GemmInput(gated))

    def uncompiled(self, qkv: Tensor, batch: Batch) -> Tensor:
        """Rotate, write the cache and attend."""
        kernels, cache, metadata = self._kernels, self._cache, batch.groups[self._group]
        queries = kernels.rope_write(qkv, cache, self._angles, self._head_norms, metadata)
        window = self.cache_spec.window
        return kernels.attend(queries, cache, self._scale, window, metadata).flatten(1)
