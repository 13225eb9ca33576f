"""Unquantized experts for a lone token, in two GEMVs. The second also adds up the experts."""

# Kernels grow tuples, which Triton cannot annotate.
# mypy: disable-error-code="assignment, misc"

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from aserve.kernels.activation.reference import Activation
from aserve.kernels.activation.triton import activated
from aserve.kernels.dependent_launch import await_previous, dependent_launch
from aserve.kernels.experts.reference import Choices
from aserve.kernels.gemm.reference import GemmInput, Matrix
from aserve.kernels.gemm.ring_gemv import fits_ring, ring_gemv

_MOST_HELD = 128 * 1024  # bytes of weights in the registers of one program
_RINGS = True, True  # whether each GEMV takes the ring where that fits


@triton.jit
def _load_lines(stack, lines, chosen, K: tl.constexpr):
    columns = tl.arange(0, triton.next_power_of_2(K))[None, :]
    at = stack + lines.to(tl.int64)[:, None] * K + columns
    return tl.load(at, chosen & (columns < K), 0.0, eviction_policy="evict_first")


@triton.jit
def _load_row(x, K: tl.constexpr):
    columns = tl.arange(0, triton.next_power_of_2(K))[None, :]
    return tl.load(x + columns, columns < K, 0.0).to(tl.float32)


@triton.jit
def _experts_up(
    x, experts, shares, stack, inner,
    COUNT: tl.constexpr, SHARED: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
    LINES: tl.constexpr, ACTIVATION: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Shared experts come first, since their weights can be loaded while the router still runs."""
    HALVES: tl.constexpr = 1 + ACTIVATION.gated
    place = tl.num_programs(1) - 1 - tl.program_id(1)
    expert = COUNT - 1 - tl.program_id(1)
    if tl.program_id(1) >= SHARED:
        if PDL:
            gdc_wait()
        expert = tl.load(experts + place)
    first, each = tl.program_id(0) * (LINES // HALVES), tl.arange(0, LINES)
    lines = (expert * HALVES + each % HALVES) * N + tl.minimum(first + each // HALVES, N - 1)
    tile = _load_lines(stack, lines, expert >= 0, K)
    if PDL:
        gdc_wait()
        gdc_launch_dependents()  # only now, so that the next kernel can read the choices at once
    share = tl.where(expert >= 0, tl.load(shares + place), 0.0)
    gate = tl.sum(tile.to(tl.float32) * _load_row(x, K), 1)
    up = gate
    if ACTIVATION.gated:
        gate, up = gate.reshape(LINES // 2, 2).split()
    outputs = first + tl.arange(0, LINES // HALVES)
    tl.store(inner + place * N + outputs, activated(gate, up, ACTIVATION) * share, outputs < N)


@triton.jit
def _experts_down(
    inner, experts, stack, out, CHOICES: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    output, tiles = tl.program_id(0) + tl.arange(0, 1), ()
    for place in tl.static_range(CHOICES):
        expert = tl.load(experts + place)
        tiles += (_load_lines(stack, expert * N + output, expert >= 0, K),)
    await_previous(PDL)
    products = tl.zeros(tiles[0].shape, tl.float32)
    for place in tl.static_range(CHOICES):
        products += tiles[place].to(tl.float32) * _load_row(inner + place * K, K)
    tl.store(out + output, tl.sum(products, 1))


def fits_lone(x: Tensor, choices: Choices, gate_up: Matrix, down: Matrix) -> bool:
    if len(x) > 1 or any(m.format != "plain" or m.bias is not None for m in (gate_up, down)):
        return False
    hidden, width = (triton.next_power_of_2(size) for size in down.values.shape[1:])
    return bool(max(2 * hidden, choices.experts.numel() * width) * x.element_size() <= _MOST_HELD)


def mix_lone(
    x: Tensor, choices: Choices, gate_up: Matrix, down: Matrix, activation: Activation, shared: int
) -> Tensor:
    """The last `shared` choices are the last experts of the stacks."""
    (count, hidden, width), per_token = down.values.shape, choices.experts.shape[1]
    inner, out = x.new_empty(per_token, width), x.new_empty(1, hidden)
    if _RINGS[0] and fits_ring(x, gate_up):
        inner = ring_gemv(GemmInput(x), gate_up, None, activation, choices, shared)
    else:
        lines = min(max(8192 // triton.next_power_of_2(hidden), 2), 8)
        _experts_up[(triton.cdiv(gate_up.values.shape[1], lines), per_token)](
            x, *choices, gate_up.values, inner, count, shared, width, hidden, lines, activation,
            num_warps=4 if hidden <= 4096 else 8, **dependent_launch(x),
        )  # fmt: skip
    if _RINGS[1] and fits_ring(x, down, per_token):
        return ring_gemv(GemmInput(inner), down, None, None, choices, shared)
    held = per_token * triton.next_power_of_2(width) * x.element_size()
    _experts_down[(hidden,)](
        inner, choices.experts, down.values, out, per_token, hidden, width,
        num_warps=max(triton.next_power_of_2(held) // 8192, 4), **dependent_launch(x),
    )  # fmt: skip
    return out
