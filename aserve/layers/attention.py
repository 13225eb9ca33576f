"""Grouped-query attention, over the whole context or a sliding window."""

from typing import NamedTuple

import torch
from torch import Tensor

from aserve.kernels.batch import Batch
from aserve.kernels.rope import HeadNorms
from aserve.layers.linear import Linear
from aserve.layers.parts import Parts


class CacheSpec(NamedTuple):
    """The cache that a layer needs."""

    slot: tuple[int, ...]  # the shape of what it keeps for one token
    window: int | None  # how many tokens back it reads, or None for all


class Attention:
    def __init__(self, parts: Parts, name: str, window: int | None) -> None:
        config = parts.config
        hidden, size = config.hidden_size, config.head_dim
        queries, keys = config.num_attention_heads * size, config.num_key_value_heads * size
        qkv = {f"{name}.q_proj": queries, f"{name}.k_proj": keys, f"{name}.v_proj": keys}
        self._qkv = Linear(parts, qkv, hidden, bias=config.qkv_bias)
        self._output = Linear(parts, {f"{name}.o_proj": hidden}, queries, bias=config.output_bias)
        self._norms = None
        if config.qk_norm:
            query, key = (parts.weights.read(f"{name}.{x}_norm.weight", size) for x in "qk")
            self._norms = HeadNorms(query, key, config.rms_norm_eps)
        self._kernels = parts.kernels
        self._scale = size**-0.5
        self.spec = CacheSpec((2, config.num_key_value_heads, size), window)
        self.cache = self.angles = torch.empty(0)  # until the runner has sized them

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self._output(self.mix(self._qkv(x), batch))

    def mix(self, qkv: Tensor, batch: Batch) -> Tensor:
        """All that depends on positions and the cache, and that torch.compile must leave alone."""
        queries = self._kernels.rope_write(qkv, self.cache, self.angles, self._norms, batch)
        mixed = self._kernels.attend(queries, self.cache, self._scale, self.spec.window, batch)
        return mixed.flatten(1)
