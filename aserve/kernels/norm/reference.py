"""RMSNorm, with the residual add that comes before it and the quantization that may follow."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

FP8_MAX = 448.0
SMALLEST_PEAK = 1e-12  # keeps the scale of a row of zeros above zero


InputForm = Literal["plain", "fp8", "both"]  # in which the GEMMs after a norm take their input


class Norm(NamedTuple):
    weight: Tensor
    eps: float
    output: InputForm = "plain"


class Normed(NamedTuple):
    total: Tensor  # the input plus the residual
    plain: Tensor | None = None
    fp8: Tensor | None = None
    scales: Tensor | None = None  # [tokens, 1]: the norm is `fp8 * scales`


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight).to(x.dtype)


def quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    wide = x.float()
    scales = wide.abs().amax(-1, keepdim=True).clamp(min=SMALLEST_PEAK) * (1 / FP8_MAX)
    return (wide / scales).to(torch.float8_e4m3fn), scales


def add_norm(x: Tensor, residual: Tensor | None, norm: Norm) -> Normed:
    total = x if residual is None else x + residual
    plain = rms_norm(total, norm.weight, norm.eps)
    if norm.output == "plain":
        return Normed(total, plain)
    return Normed(total, plain if norm.output == "both" else None, *quantize_rows(plain))
