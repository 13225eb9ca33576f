"""Residual add, RMSNorm and FP8 quantization in one pass, a token to a program."""

# Kernels grow tuples, which Triton cannot annotate.
# mypy: disable-error-code="assignment"

import torch
import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.dependent_launch import await_previous, dependent_launch
from aserve.kernels.norm import reference
from aserve.kernels.norm.reference import Norm, Normed


@triton.jit
def normalized(value, weight, eps, WIDTH: tl.constexpr):
    """`value` has the model's number type, and zeros past WIDTH."""
    wide = value.to(tl.float32)
    wide *= tl.rsqrt(tl.sum(wide * wide) / WIDTH + eps)
    return (wide * weight.to(tl.float32)).to(value.dtype)


@triton.jit
def run_pending_norm(parts, gains, pending, places, stores, WIDTH: tl.constexpr):
    """For a GEMM whose programs each repeat the norm. Those for which `stores` holds write it.

    The inputs come in parts, whose first two axes lie along a row. A third is for tokens. `places`
    has each part's offsets, and which of them exist.
    """
    residual, _, eps, total, plain = pending
    if residual is not None:
        sums = ()
        for n in tl.static_range(len(parts)):
            earlier = tl.load(residual + places[n][0], places[n][1], 0.0)
            sums += ((parts[n].to(tl.float32) + earlier.to(tl.float32)).to(earlier.dtype),)
        parts = sums
    squares, normed = 0.0, ()
    for n in tl.static_range(len(parts)):
        squares += parts[n].to(tl.float32) * parts[n].to(tl.float32)
    scale = tl.rsqrt(tl.sum(tl.sum(squares, 1, True), 0, True) / WIDTH + eps)
    for n in tl.static_range(len(parts)):
        at, inside = places[n]
        normed += ((parts[n].to(tl.float32) * scale * gains[n].to(tl.float32)).to(parts[n].dtype),)
        tl.store(plain + at, normed[n], inside & stores)
        if residual is not None:
            tl.store(total + at, parts[n], inside & stores)
    return normed


@triton.jit
def _divided(values, divisor):
    """Rounded as a division is, in three instructions: a product, and a correction of its error."""
    reciprocal = tl.div_rn(1.0, divisor)
    rough = values * reciprocal
    return tl.fma(tl.fma(rough, divisor, -values), -reciprocal, rough)


@triton.jit
def store_normed(value, weight, eps, token, plain, fp8, scales, WIDTH: tl.constexpr):
    columns, normed = tl.arange(0, value.shape[0]), normalized(value, weight, eps, WIDTH)
    if plain is not None:
        tl.store(plain + token * WIDTH + columns, normed, columns < WIDTH)
    if fp8 is not None:
        wide = normed.to(tl.float32)
        scale = tl.maximum(tl.max(tl.abs(wide)), reference.SMALLEST_PEAK) * (1 / reference.FP8_MAX)
        tl.store(scales + token, scale)
        tl.store(fp8 + token * WIDTH + columns, _divided(wide, scale), columns < WIDTH)


@triton.jit
def _add_norm(
    x, residual, weight, eps, total, plain, fp8, scales, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    at = token * WIDTH + columns
    gain = tl.load(weight + columns, inside, 0.0)
    await_previous(PDL)
    value = tl.load(x + at, inside, 0.0)
    if residual is not None:
        earlier = tl.load(residual + at, inside, 0.0)
        value = (value.to(tl.float32) + earlier.to(tl.float32)).to(value.dtype)
        tl.store(total + at, value, inside)
    store_normed(value, gain, eps, token, plain, fp8, scales, WIDTH)


def empty_normed(total: Tensor, norm: Norm) -> Normed:
    plain = None if norm.output == "fp8" else torch.empty_like(total)
    if norm.output == "plain":
        return Normed(total, plain)
    fp8 = torch.empty_like(total, dtype=torch.float8_e4m3fn)
    return Normed(total, plain, fp8, total.new_empty(len(total), 1, dtype=torch.float32))


def add_norm(x: Tensor, residual: Tensor | None, norm: Norm, out: Normed | None = None) -> Normed:
    tokens, width = x.shape
    out = out or empty_normed(x if residual is None else torch.empty_like(x), norm)
    block = triton.next_power_of_2(width)
    warps = min(max(block // 512, 1), 16)
    _add_norm[(tokens,)](
        x,
        residual,
        norm.weight,
        norm.eps,
        *out,
        width,
        block,
        num_warps=warps,
        **dependent_launch(x),
    )
    return out
