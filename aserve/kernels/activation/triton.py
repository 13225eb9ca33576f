"""SiLU and the product with the up projection in one pass, and quantization by token."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.dependent_launch import await_previous, dependent_launch
from aserve.kernels.norm import reference as norm

_BLOCK = 1024


@triton.jit
def _silu_mul(gate_up, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    await_previous(PDL)
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // blocks).to(tl.int64)
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gate = tl.load(gate_up + token * 2 * WIDTH + columns, inside).to(tl.float32)
    up = tl.load(gate_up + token * 2 * WIDTH + WIDTH + columns, inside).to(tl.float32)
    tl.store(out + token * WIDTH + columns, gate * tl.sigmoid(gate) * up, inside)


@triton.jit
def _quantize(
    x,
    out,
    scales,
    GATED: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    await_previous(PDL)
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = columns < WIDTH
    x += token * (2 * WIDTH if GATED else WIDTH)
    value = tl.load(x + columns, inside, 0.0).to(tl.float32)
    if GATED:
        value *= tl.sigmoid(value) * tl.load(x + WIDTH + columns, inside, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(value)), norm.SMALLEST_PEAK) * (1 / norm.FP8_MAX)
    tl.store(scales + token, scale)
    tl.store(out + token * WIDTH + columns, value * (1 / scale), inside)


def quantize_rows(x: Tensor, *, gated: bool = False) -> tuple[Tensor, Tensor]:
    tokens, width = x.shape[0], x.shape[1] // (1 + gated)
    out = x.new_empty(tokens, width, dtype=torch.float8_e4m3fn)
    scales = x.new_empty(tokens, 1, dtype=torch.float32)
    block = triton.next_power_of_2(width)
    warps = min(max(block // 512, 1), 16)
    _quantize[(tokens,)](
        x, out, scales, gated, width, block, num_warps=warps, **dependent_launch(x)
    )
    return out, scales


def silu_mul_fp8(gate_up: Tensor) -> tuple[Tensor, Tensor]:
    return quantize_rows(gate_up, gated=True)


def silu_mul(gate_up: Tensor) -> Tensor:
    tokens, width = gate_up.shape[0], gate_up.shape[1] // 2
    out = gate_up.new_empty(tokens, width)
    _silu_mul[(tokens * triton.cdiv(width, _BLOCK),)](
        gate_up, out, width, _BLOCK, **dependent_launch(out)
    )
    return out
