"""A feed-forward block in which each token takes a few experts."""

import torch
from torch import Tensor

from aserve.layers.linear import UnpairedLinear
from aserve.layers.parts import Parts


class ExpertBlock:
    def __init__(self, parts: Parts, name: str) -> None:
        assert parts.config.experts is not None
        self._per_token = parts.config.experts.per_token
        self._router = UnpairedLinear(parts, f"{name}.router.layer")
        self._gate_up = parts.weights.read(f"{name}.input_linear.weight")
        self._down = parts.weights.read(f"{name}.output_linear.weight")
        self._kernels = parts.kernels

    def __call__(self, x: Tensor) -> Tensor:
        scores, chosen = self._router(x).float().topk(self._per_token)
        shares = scores.softmax(-1)
        linear, silu_mul = self._kernels.linear, self._kernels.silu_mul
        out = torch.zeros_like(x, dtype=torch.float32)
        for expert in chosen.unique().tolist():
            tokens, place = torch.where(chosen == expert)
            inner = silu_mul(linear(x[tokens], self._gate_up[expert], None))
            result = linear(inner, self._down[expert], None)
            out.index_add_(0, tokens, result * shares[tokens, place, None])
        return out.to(x.dtype)
