"""Activations in one pass, with or without quantization by token."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.activation.reference import Activation
from aserve.kernels.constants import LOG2_E
from aserve.kernels.dependent_launch import await_previous, dependent_launch
from aserve.kernels.norm import reference as norm

_BLOCK = 1024


@triton.jit
def _sigmoid(x):
    """Five instructions. `tl.sigmoid` takes twice as many to guard numbers that round to 0 here."""
    root = tl.rsqrt(1 + tl.exp2(x * -LOG2_E))
    return root * root


@triton.jit
def activated(gate, up, ACTIVATION: tl.constexpr):
    """In float32. An activation with no gate reads only its first operand."""
    if ACTIVATION.kind == "swiglu":
        out = gate * (_sigmoid(gate) * up)
    elif ACTIVATION.kind == "geglu":  # (1 + tanh(z)) / 2 is sigmoid(2 z)
        out = gate * _sigmoid(1.5957691216 * gate * (1 + 0.044715 * gate * gate)) * up
    elif ACTIVATION.kind == "clamped swiglu":
        gate = tl.minimum(gate, ACTIVATION.limit)
        up = tl.minimum(tl.maximum(up, -ACTIVATION.limit), ACTIVATION.limit)
        out = gate * _sigmoid(gate * ACTIVATION.alpha) * (up + ACTIVATION.up_offset)
    else:
        out = tl.maximum(gate, 0.0) * gate
    return out


@triton.jit
def _load_activated(x, token, columns, WIDTH: tl.constexpr, ACTIVATION: tl.constexpr):
    x += token * (2 * WIDTH if ACTIVATION.gated else WIDTH) + columns
    gate = tl.load(x, columns < WIDTH, 0.0).to(tl.float32)
    up = tl.load(x + WIDTH, columns < WIDTH, 0.0).to(tl.float32) if ACTIVATION.gated else gate
    return activated(gate, up, ACTIVATION)


@triton.jit
def _activate(
    x, out, ACTIVATION: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    await_previous(PDL)
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // blocks).to(tl.int64)
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    value = _load_activated(x, token, columns, WIDTH, ACTIVATION)
    tl.store(out + token * WIDTH + columns, value, columns < WIDTH)


@triton.jit
def _quantize(
    x, out, scales, ACTIVATION: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    await_previous(PDL)
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = columns < WIDTH
    if ACTIVATION is None:
        value = tl.load(x + token * WIDTH + columns, inside, 0.0).to(tl.float32)
    else:
        value = _load_activated(x, token, columns, WIDTH, ACTIVATION)
    scale = tl.maximum(tl.max(tl.abs(value)), norm.SMALLEST_PEAK) * (1 / norm.FP8_MAX)
    tl.store(scales + token, scale)
    tl.store(out + token * WIDTH + columns, value * (1 / scale), inside)


@triton.jit
def _sigmoid_gate(
    x, gate, out, GATE_STRIDE: tl.constexpr, ONE_COLUMN: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    await_previous(PDL)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gate += token * GATE_STRIDE
    logits = tl.load(gate) if ONE_COLUMN else tl.load(gate + columns, inside)
    value = tl.load(x + token * WIDTH + columns, inside).to(tl.float32)
    tl.store(out + token * WIDTH + columns, value * tl.sigmoid(logits.to(tl.float32)), inside)


def activate_fp8(x: Tensor, activation: Activation | None) -> tuple[Tensor, Tensor]:
    tokens, width = x.shape[0], x.shape[1] // (2 if activation and activation.gated else 1)
    out = x.new_empty(tokens, width, dtype=torch.float8_e4m3fn)
    scales = x.new_empty(tokens, 1, dtype=torch.float32)
    block = triton.next_power_of_2(width)
    warps = min(max(block // 512, 1), 16)
    _quantize[(tokens,)](
        x, out, scales, activation, width, block, num_warps=warps, **dependent_launch(x)
    )
    return out, scales


def quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    return activate_fp8(x, None)


def activate(x: Tensor, activation: Activation) -> Tensor:
    tokens, width = x.shape[0], x.shape[1] // (1 + activation.gated)
    out = x.new_empty(tokens, width)
    _activate[(tokens * triton.cdiv(width, _BLOCK),)](
        x, out, activation, width, _BLOCK, **dependent_launch(out)
    )
    return out


def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    out, (tokens, width) = torch.empty_like(x), x.shape
    _sigmoid_gate[(tokens, triton.cdiv(width, _BLOCK))](
        x, gate, out, gate.stride(0), gate.shape[1] == 1, width, _BLOCK, **dependent_launch(out)
    )
    return out
