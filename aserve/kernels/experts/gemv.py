"""Unquantized experts for a lone token, in two GEMVs. The second also adds up the experts."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from aserve.kernels.activation.reference import Activation
from aserve.kernels.activation.triton import activated
from aserve.kernels.dependent_launch import await_previous, dependent_launch, prefetch_span
from aserve.kernels.experts.reference import Choices
from aserve.kernels.gemm.reference import Matrix

_MOST_HELD = 128 * 1024  # bytes of weights in the registers of one program
_FETCHERS = tl.constexpr(128)
UP = (4, 4)
DOWN = (1, 4)
PREFETCH = (0, 0)


@triton.jit
def _load_lines(stack, lines, chosen, K: tl.constexpr):
    columns = tl.arange(0, triton.next_power_of_2(K))[None, :]
    at = stack + lines.to(tl.int64)[:, None] * K + columns
    return tl.load(at, chosen & (columns < K), 0.0, eviction_policy="evict_first")


@triton.jit
def _load_row(x, K: tl.constexpr):
    columns = tl.arange(0, triton.next_power_of_2(K))[None, :]
    return tl.load(x + columns, columns < K, 0.0).to(tl.float32)


@triton.jit(do_not_specialize=["p_up", "p_down"])
def _experts_up(
    x, experts, shares, stack, down, inner, p_up, p_down,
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
        if (tl.program_id(1) == 0) & (tl.program_id(0) < _FETCHERS):
            if p_up > 0:
                prefetch_span(stack + ((COUNT - SHARED) * HALVES * N * K) + tl.program_id(0) * p_up, p_up)
            if p_down > 0:
                prefetch_span(down + ((COUNT - SHARED) * N * K) + tl.program_id(0) * p_down, p_down)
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
    LINES: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    outputs = tl.program_id(0) * LINES + tl.arange(0, LINES)
    tiles = ()
    for place in tl.static_range(CHOICES):
        expert = tl.load(experts + place)
        tiles += (_load_lines(stack, expert * N + tl.minimum(outputs, N - 1), expert >= 0, K),)
    await_previous(PDL)
    products = tl.zeros(tiles[0].shape, tl.float32)
    for place in tl.static_range(CHOICES):
        products += tiles[place].to(tl.float32) * _load_row(inner + place * K, K)
    tl.store(out + outputs, tl.sum(products, 1), outputs < N)


def fits_lone(choices: Choices, gate_up: Matrix, down: Matrix) -> bool:
    tokens, per_token = choices.experts.shape
    if tokens > 1 or any(m.format != "plain" or m.bias is not None for m in (gate_up, down)):
        return False
    hidden, width = (triton.next_power_of_2(size) for size in down.values.shape[1:])
    return bool(max(2 * hidden, per_token * width) * down.values.element_size() <= _MOST_HELD)


def mix_lone(
    x: Tensor, choices: Choices, gate_up: Matrix, down: Matrix, activation: Activation, shared: int
) -> Tensor:
    """The last `shared` choices are the last experts of the stacks."""
    (count, hidden, width), per_token = down.values.shape, choices.experts.shape[1]
    inner, out = x.new_empty(per_token, width), x.new_empty(1, hidden)
    lines, warps = UP
    ahead = [int(f * shared * m.values[0].numel()) // 128 // 16 * 16 for f, m in zip(PREFETCH, (gate_up, down))]
    _experts_up[(triton.cdiv(gate_up.values.shape[1], lines), per_token)](
        x, *choices, gate_up.values, down.values, inner, *ahead, count, shared, width, hidden, lines, activation,
        num_warps=warps, **dependent_launch(x),
    )  # fmt: skip
    lines, warps = DOWN
    _experts_down[(triton.cdiv(hidden, lines),)](
        inner, choices.experts, down.values, out, per_token, hidden, width, lines,
        num_warps=warps, **dependent_launch(x),
    )  # fmt: skip
    return out
