"""The gate of a SwiGLU block."""

import torch.nn.functional as F
from torch import Tensor

from aserve.kernels.norm.reference import quantize_rows


def silu_mul(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return F.silu(gate) * up


def silu_mul_fp8(gate_up: Tensor) -> tuple[Tensor, Tensor]:
    return quantize_rows(silu_mul(gate_up))
