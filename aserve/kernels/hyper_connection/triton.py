"""Two launches before a block and one after it.

The linear has few outputs and many inputs, so its GEMM is split along the inputs, and the next
kernel adds up the splits. There, one program collapses a token while another runs its Sinkhorn.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.dependent_launch import await_previous, dependent_launch
from aserve.kernels.hyper_connection.reference import Mixing
from aserve.kernels.norm.reference import Norm, Normed
from aserve.kernels.norm.triton import empty_normed, store_normed

_TOKENS, _DEPTH, _SPLITS = 32, 64, 32
_FEW_TOKENS, _TOGETHER = 4, 4  # for the GEMV: the most tokens, and a program's outputs
_BLOCK = 512


@triton.jit(do_not_specialize=["tokens"])
def _project_streams(
    streams, weight, partials, tokens,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, LINE: tl.constexpr, TOKENS: tl.constexpr,
    DEPTH: tl.constexpr, SPLITS: tl.constexpr, PRECISION: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A line of `partials` has a split's sums for each output, and then its sum of squares."""
    await_previous(PDL)
    split, outputs = tl.program_id(1), tl.arange(0, LINE)[None, :]
    rows = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    total, squares = tl.zeros((TOKENS, LINE), tl.float32), tl.zeros((TOKENS, DEPTH), tl.float32)
    for start in range(split * DEPTH, INPUTS, SPLITS * DEPTH):
        inputs = start + tl.arange(0, DEPTH)
        real = inputs < INPUTS
        x = tl.load(streams + rows * INPUTS + inputs[None, :], (rows < tokens) & real[None, :], 0.0)
        at = weight + outputs * INPUTS + inputs[:, None]
        weights = tl.load(at, (outputs < OUTPUTS) & real[:, None], 0.0)
        wide = x.to(tl.float32)
        total = tl.dot(wide, weights, total, input_precision=PRECISION)
        squares += wide * wide
    total = tl.where(outputs == OUTPUTS, tl.sum(squares, 1, keep_dims=True), total)
    tl.store(partials + (rows * SPLITS + split) * LINE + outputs, total, rows < tokens)


@triton.jit
def _project_few(
    streams, weight, partials,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, LINE: tl.constexpr, SPLITS: tl.constexpr,
    TOGETHER: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """The same as a GEMV, which holds its weights before the previous kernel has ended."""
    span: tl.constexpr = triton.next_power_of_2((INPUTS + SPLITS - 1) // SPLITS)
    split, token = tl.program_id(1), tl.program_id(2)
    outputs = tl.program_id(0) * TOGETHER + tl.arange(0, TOGETHER)
    inputs = split * span + tl.arange(0, span)[None, :]
    real, lines = inputs < INPUTS, outputs[:, None]
    weights = tl.load(weight + lines * INPUTS + inputs, (lines < OUTPUTS) & real, 0.0)
    await_previous(PDL)
    x = tl.load(streams + token * INPUTS + inputs, real, 0.0).to(tl.float32)
    total = tl.sum(tl.where(lines == OUTPUTS, x, weights) * x, 1)
    tl.store(partials + (token * SPLITS + split) * LINE + outputs, total)


@triton.jit
def _logits(lines, outputs, real, bias, factor):
    """Add up the splits of a matrix of outputs. `lines` has the address of each split."""
    sums = tl.sum(tl.load(lines[:, None, None] + outputs[None], real[None], 0.0), 0)
    return sums * factor + tl.load(bias + outputs, real, 0.0)


@triton.jit
def _collapse_streams(
    streams, partials, mixing, weights, norm_weight, norm_eps, normed,
    STREAMS: tl.constexpr, HIDDEN: tl.constexpr, OUTPUTS: tl.constexpr, LINE: tl.constexpr,
    SPLITS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    await_previous(PDL)
    token = tl.program_id(0).to(tl.int64)
    lines = partials + (token * SPLITS + tl.arange(0, SPLITS)) * LINE
    factor = tl.rsqrt(tl.sum(tl.load(lines + OUTPUTS)) / (STREAMS * HIDDEN) + mixing.eps)
    each = tl.arange(0, triton.next_power_of_2(STREAMS))[None, :]
    real = each < STREAMS
    if tl.program_id(1) == 0:
        gates = tl.sigmoid(_logits(lines, each, real, mixing.bias, factor * tl.load(mixing.scales)))
        columns = tl.arange(0, triton.next_power_of_2(HIDDEN))
        inside = columns < HIDDEN
        total = tl.zeros(columns.shape, tl.float32)
        for stream in tl.static_range(STREAMS):
            x = tl.load(streams + (token * STREAMS + stream) * HIDDEN + columns, inside, 0.0)
            total += x.to(tl.float32) * (
                tl.sum(tl.where(each == stream, gates, 0.0)) + mixing.floor
            )
        collapsed = total.to(streams.dtype.element_ty)
        tl.store(normed.total + token * HIDDEN + columns, collapsed, inside)
        gain = tl.load(norm_weight + columns, inside, 0.0)
        store_normed(collapsed, gain, norm_eps, token, *normed[1:], HIDDEN)
    elif weights is not None:
        _store_weights(weights + token * (1 + STREAMS) * STREAMS, lines, mixing, factor, STREAMS)


@triton.jit
def _store_weights(weights, lines, mixing, factor, STREAMS: tl.constexpr):
    each = tl.arange(0, triton.next_power_of_2(STREAMS))[None, :]
    real, scale = each < STREAMS, factor * tl.load(mixing.scales + 1)
    gates = 2 * tl.sigmoid(_logits(lines, STREAMS + each, real, mixing.bias, scale))
    tl.store(weights + each, gates, real)
    cells, inside = each.T * STREAMS + each, real.T & real
    scale = factor * tl.load(mixing.scales + 2)
    logits = tl.where(real, _logits(lines, 2 * STREAMS + cells, inside, mixing.bias, scale), -1e30)
    matrix = tl.exp(logits - tl.max(logits, 1, keep_dims=True))
    matrix = tl.where(inside, matrix / tl.sum(matrix, 1, keep_dims=True) + mixing.floor, 0.0)
    matrix /= tl.sum(matrix, 0, keep_dims=True) + mixing.floor
    for _ in range(mixing.iterations - 1):
        matrix /= tl.sum(matrix, 1, keep_dims=True) + mixing.floor
        matrix /= tl.sum(matrix, 0, keep_dims=True) + mixing.floor
    tl.store(weights + STREAMS + cells, matrix, inside)


@triton.jit
def _expand_streams(
    output, streams, weights, expanded,
    STREAMS: tl.constexpr, HIDDEN: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    await_previous(PDL)
    token = tl.program_id(0).to(tl.int64)
    each = tl.arange(0, triton.next_power_of_2(STREAMS))[:, None]
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    real, inside = each < STREAMS, columns < HIDDEN
    weights += token * (1 + STREAMS) * STREAMS + each
    x = tl.load(output + token * HIDDEN + columns, inside)
    total = tl.load(weights, real) * x.to(tl.float32)
    for stream in tl.static_range(STREAMS):
        x = tl.load(streams + (token * STREAMS + stream) * HIDDEN + columns, inside)
        total += tl.load(weights + (1 + stream) * STREAMS, real) * x.to(tl.float32)
    tl.store(expanded + (token * STREAMS + each) * HIDDEN + columns, total, real & inside)


def collapse_streams(streams: Tensor, mixing: Mixing, norm: Norm) -> tuple[Normed, Tensor | None]:
    tokens, (outputs, inputs), hidden = len(streams), mixing.weight.shape, len(norm.weight)
    count, line = inputs // hidden, max(triton.next_power_of_2(outputs + 1), 16)
    splits = min(triton.next_power_of_2(triton.cdiv(inputs, _DEPTH)), _SPLITS)
    partials = streams.new_empty(tokens, splits, line, dtype=torch.float32)
    # TF32 holds 16-bit streams exactly, and rounds the weights less than BF16 would.
    precision = "ieee" if streams.dtype == torch.float32 else "tf32"
    if tokens <= _FEW_TOKENS:
        _project_few[(outputs // _TOGETHER + 1, splits, tokens)](
            streams, mixing.weight, partials, outputs, inputs, line, splits, _TOGETHER,
            num_warps=2, **dependent_launch(streams),
        )  # fmt: skip
    else:
        _project_streams[(triton.cdiv(tokens, _TOKENS), splits)](
            streams, mixing.weight, partials, tokens, outputs, inputs, line, _TOKENS, _DEPTH,
            splits, precision, **dependent_launch(streams),
        )  # fmt: skip
    normed = empty_normed(streams.new_empty(tokens, hidden), norm)
    weights = partials.new_empty(tokens, 1 + count, count) if outputs > count else None
    _collapse_streams[(tokens, 1 if weights is None else 2)](
        streams, partials, mixing, weights, norm.weight, norm.eps, normed, count, hidden, outputs,
        line, splits, num_warps=8, **dependent_launch(streams),
    )  # fmt: skip
    return normed, weights


def expand_streams(output: Tensor, streams: Tensor, weights: Tensor) -> Tensor:
    (tokens, hidden), expanded = output.shape, torch.empty_like(streams)
    _expand_streams[(tokens, triton.cdiv(hidden, _BLOCK))](
        output, streams, weights, expanded, weights.shape[2], hidden, _BLOCK,
        **dependent_launch(output),
    )  # fmt: skip
    return expanded
