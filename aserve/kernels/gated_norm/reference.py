"""RMSNorm over groups of channels, multiplied by the SiLU of a gate."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor


class GatedNorm(NamedTuple):
    weight: Tensor  # [groups, channels of a group]
    eps: float
    gates_first: bool  # Mamba-2 gates and then normalizes, and DeltaNet does the reverse


def gated_norm(x: Tensor, gate: Tensor, norm: GatedNorm) -> Tensor:
    wide, factor = (
        each.float().unflatten(1, norm.weight.shape) for each in (x, F.silu(gate.float()))
    )
    if norm.gates_first:
        wide = wide * factor
    wide = wide * (wide.square().mean(2, keepdim=True) + norm.eps).rsqrt() * norm.weight
    out: Tensor = wide if norm.gates_first else wide * factor
    return out.flatten(1).to(x.dtype)
