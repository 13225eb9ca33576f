"""What stands between the two GEMMs of an MLP, and the sigmoid gate on a block's output."""

from typing import Literal, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from aserve.kernels.norm.reference import quantize_rows


class Activation(NamedTuple):
    kind: Literal["swiglu", "geglu", "clamped swiglu", "squared relu"]
    gated: bool = True  # then its input is twice as wide as its output: the gates, and the ups
    alpha: float = 1.0  # these three are the clamped one's
    limit: float = 0.0
    up_offset: float = 0.0


SWIGLU = Activation("swiglu")
GEGLU = Activation("geglu")
SQUARED_RELU = Activation("squared relu", gated=False)


def activate(x: Tensor, activation: Activation) -> Tensor:
    if not activation.gated:
        return F.relu(x).square()
    gate, up = x.chunk(2, dim=-1)
    if activation.kind == "swiglu":
        return F.silu(gate) * up
    if activation.kind == "geglu":
        return F.gelu(gate, approximate="tanh") * up
    alpha, limit = activation.alpha, activation.limit
    gate = gate.clamp(max=limit)
    return gate * (alpha * gate).sigmoid() * (up.clamp(-limit, limit) + activation.up_offset)


def activate_fp8(x: Tensor, activation: Activation) -> tuple[Tensor, Tensor]:
    return quantize_rows(activate(x, activation))


def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    """`gate` has the shape of `x`, or one column."""
    return x * gate.sigmoid()
