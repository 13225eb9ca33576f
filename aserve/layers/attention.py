"""Grouped-query attention, over the whole context or a sliding window."""

from typing import NamedTuple

import torch
from torch import Tensor

from aserve.kernels.batch import Batch
from aserve.kernels.gemm.reference import GemmInput
from aserve.kernels.rope.reference import HeadNorms
from aserve.layers.linear import Linear
from aserve.layers.parts import Parts


class CacheSpec(NamedTuple):
    """The cache that a layer needs."""

    slot: tuple[int, ...]  # the shape of what it keeps for one token
    window: int | None  # how many tokens back it reads, or None for all
    dtype: torch.dtype


class Attention:
    def __init__(self, parts: Parts, name: str, window: int | None) -> None:
        config = parts.config
        weights, size = parts.weights, config.head_dim
        self._qkv = Linear(parts, *(f"{name}.{x}_proj" for x in "qkv"))
        self._output = Linear(parts, f"{name}.o_proj")
        self.takes = self._qkv.takes
        self._norms = None
        if config.qk_norm:
            query, key = (weights.read(f"{name}.{x}_norm.weight") for x in "qk")
            self._norms = HeadNorms(query, key, config.rms_norm_eps)
        self._kernels = parts.kernels
        self._scale = config.attention_multiplier or size**-0.5
        kv_heads = weights.cuts[f"{name}.k_proj.weight"].held[0] // size
        self.spec = CacheSpec((2, kv_heads, size), window, parts.cache_dtype)
        self.cache = self.angles = torch.empty(0)  # until the runner has sized them

    def __call__(self, x: GemmInput, batch: Batch) -> Tensor:
        return self._output(GemmInput(self.mix(self._qkv(x), batch)))

    def mix(self, qkv: Tensor, batch: Batch) -> Tensor:
        """All that depends on positions and the cache, and that torch.compile must leave alone."""
        queries = self._kernels.rope_write(qkv, self.cache, self.angles, self._norms, batch)
        mixed = self._kernels.attend(queries, self.cache, self._scale, self.spec.window, batch)
        return mixed.flatten(1)
