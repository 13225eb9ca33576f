"""Residual add and RMSNorm in one pass, a token to a program."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _add_norm(x, residual, weight, normed, total, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    scale = tl.load(weight + columns, inside).to(tl.float32)
    value = tl.load(x + at, inside, 0.0).to(tl.float32)
    if residual is not None:
        value += tl.load(residual + at, inside, 0.0).to(tl.float32)
        rounded = value.to(total.dtype.element_ty)
        tl.store(total + at, rounded, inside)
        value = rounded.to(tl.float32)  # as the next pipeline stage would receive it
    tl.store(normed + at, value * tl.rsqrt(tl.sum(value * value) / WIDTH + eps) * scale, inside)


def add_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    tokens, width = x.shape
    normed = torch.empty_like(x)
    total = x if residual is None else torch.empty_like(x)
    block = triton.next_power_of_2(width)
    warps = min(max(block // 512, 1), 16)
    _add_norm[(tokens,)](x, residual, weight, normed, total, eps, width, block, num_warps=warps)
    return normed, total
