"""A program normalizes a few groups of one token."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.dependent_launch import await_previous, dependent_launch
from aserve.kernels.gated_norm.reference import GatedNorm

_NUMBERS = 2048  # to a program, unless one group has more


@triton.jit
def _gated_norm(
    x, gate, weight, out, eps, gate_stride, GROUPS: tl.constexpr, SIZE: tl.constexpr,
    AT_ONCE: tl.constexpr, GATES_FIRST: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    group = tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)[:, None]
    within = tl.arange(0, triton.next_power_of_2(SIZE))[None, :]
    channel, inside = group * SIZE + within, (group < GROUPS) & (within < SIZE)
    gain = tl.load(weight + channel, inside, 0.0).to(tl.float32)
    await_previous(PDL)
    value = tl.load(x + token * GROUPS * SIZE + channel, inside, 0.0).to(tl.float32)
    factor = tl.load(gate + token * gate_stride + channel, inside, 0.0).to(tl.float32)
    factor *= tl.sigmoid(factor)
    if GATES_FIRST:
        value *= factor
    else:
        gain *= factor
    value *= tl.rsqrt(tl.sum(value * value, 1, keep_dims=True) / SIZE + eps)
    tl.store(out + token * GROUPS * SIZE + channel, value * gain, inside)


def gated_norm(x: Tensor, gate: Tensor, norm: GatedNorm) -> Tensor:
    groups, size = norm.weight.shape
    at_once = max(_NUMBERS // triton.next_power_of_2(size), 1)
    out = torch.empty_like(x)
    _gated_norm[(len(x), triton.cdiv(groups, at_once))](
        x, gate, norm.weight, out, norm.eps, gate.stride(0), groups, size, at_once,
        norm.gates_first, num_warps=4 if size <= _NUMBERS else 8, **dependent_launch(x),
    )  # fmt: skip
    return out
