"""The SwiGLU feed-forward block."""

from torch import Tensor

from aserve.layers.linear import Linear
from aserve.layers.parts import Parts


class GatedMLP:
    def __init__(self, parts: Parts, name: str) -> None:
        config = parts.config
        hidden, inner, bias = config.hidden_size, config.intermediate_size, config.mlp_bias
        gate_up = {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}
        self._gate_up = Linear(parts, gate_up, hidden, bias=bias)
        self._down = Linear(parts, {f"{name}.down_proj": hidden}, inner, bias=bias)
        self._silu_mul = parts.kernels.silu_mul

    def __call__(self, x: Tensor) -> Tensor:
        return self._down(self._silu_mul(self._gate_up(x)))
