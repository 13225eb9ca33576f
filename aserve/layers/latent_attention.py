"""DeepSeek's attention, whose heads all come from one cached vector a token."""

import math

import torch
from torch import Tensor

from aserve.core.errors import StartupError
from aserve.core.model_config import LatentConfig
from aserve.kernels.batch import Batch
from aserve.kernels.gemm.reference import GemmInput
from aserve.kernels.latent_attention.reference import Latent
from aserve.layers.attention import CacheSpec
from aserve.layers.linear import Linear, UnpairedLinear
from aserve.layers.norm import read_norm
from aserve.layers.parts import Parts

_EPS = 1e-6  # of the two inner norms, whatever the config gives the others


class LatentAttention:
    def __init__(self, parts: Parts, name: str, sizes: LatentConfig) -> None:
        rope, rank, key = parts.config.head_dim, sizes.kv_lora_rank, sizes.qk_nope_head_dim
        if parts.weights.device.type == "cuda":
            _refuse_odd_sizes(rope, rank, key, sizes.v_head_dim)
        query = f"{name}.q_a_proj" if sizes.q_lora_rank else f"{name}.q_proj"
        compress = f"{name}.kv_a_proj_with_mqa"
        if parts.weights.cuts[f"{compress}.weight"].spans:
            first = UnpairedLinear(parts, query) if sizes.q_lora_rank else Linear(parts, query)
            self._inputs = [first, UnpairedLinear(parts, compress)]
        else:
            self._inputs = [Linear(parts, query, compress)]
        self.takes = {form for linear in self._inputs for form in linear.takes}
        self._query_up = None
        if sizes.q_lora_rank:
            self._query_up = Linear(parts, f"{name}.q_b_proj")
            self._query_norm = read_norm(parts, f"{name}.q_a_layernorm", _EPS, self._query_up.takes)
        self._output = Linear(parts, f"{name}.o_proj")
        scaling, scale = parts.config.rope, (key + rope) ** -0.5
        if scaling.rope_type != "default" and scaling.mscale_all_dim:
            scale *= (1 + 0.1 * scaling.mscale_all_dim * math.log(max(scaling.factor, 1))) ** 2
        up = parts.matrices.wide(f"{name}.kv_b_proj").view(-1, key + sizes.v_head_dim, rank)
        norm = read_norm(parts, f"{name}.kv_a_layernorm", _EPS, {"plain"})
        self._latent = Latent(up, key, norm, scale, sizes.rope_interleave)
        self._kernels = parts.kernels
        self._width = rank + rope
        self.spec = CacheSpec((1, 1, self._width), None, parts.cache_dtype)
        self.cache = self.angles = torch.empty(0)  # until the runner has sized them

    def __call__(self, x: GemmInput, batch: Batch) -> Tensor:
        queries = self._inputs[0](x)
        if len(self._inputs) == 1:
            queries, compressed = queries[:, : -self._width], queries[:, -self._width :]
        else:
            compressed = self._inputs[1](x)
        if self._query_up is not None:
            normed = self._kernels.add_norm(queries.contiguous(), None, self._query_norm)
            queries = self._query_up(GemmInput(normed.plain, normed.fp8, normed.scales))
        return self._output(GemmInput(self.mix(queries, compressed, batch)))

    def mix(self, queries: Tensor, compressed: Tensor, batch: Batch) -> Tensor:
        """All that depends on positions and the cache, and that torch.compile must leave alone."""
        return self._kernels.attend_latent(
            queries, compressed, self.cache, self.angles, self._latent, batch
        )


def _refuse_odd_sizes(*sizes: int) -> None:
    if any(size < 16 or size.bit_count() != 1 for size in sizes):
        raise StartupError(
            "On a GPU, latent attention needs qk_rope_head_dim, kv_lora_rank, qk_nope_head_dim and "
            f"v_head_dim to be powers of two from 16 on, not {sizes}. Use device=cpu."
        )
