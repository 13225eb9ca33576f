"""Three launches between two blocks: expand, project and collapse. Few tokens fuse the first two.

The linear has few outputs and many inputs, so its GEMM is split along the inputs, and the next
kernel adds up the splits. There, one program collapses a token while another runs its Sinkhorn.
"""

# mypy: disable-error-code="assignment"
# Kernels grow tuples in unrolled loops, which Triton lets no annotation describe.

import torch
import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.dependent_launch import await_previous, dependent_launch
from aserve.kernels.hyper_connection.reference import Mixing, Streams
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
def _expanded(
    values, weights, output, token, each, columns, STREAMS: tl.constexpr, HIDDEN: tl.constexpr
):
    """These columns of `each` new stream, and zeros past the last of either."""
    real, inside = each < STREAMS, columns < HIDDEN
    values += token * STREAMS * HIDDEN + columns
    if output is None:
        total = tl.load(values + each * HIDDEN, real & inside, 0.0)
    else:
        weights += token * (1 + STREAMS) * STREAMS + each
        x = tl.load(output + token * HIDDEN + columns, inside, 0.0)
        total = tl.load(weights, real, 0.0) * x.to(tl.float32)
        for stream in tl.static_range(STREAMS):
            x = tl.load(values + stream * HIDDEN, inside, 0.0)
            total += tl.load(weights + (1 + stream) * STREAMS, real, 0.0) * x.to(tl.float32)
    return total.to(values.dtype.element_ty)


@triton.jit
def _expand_streams(
    values, weights, output, expanded,
    STREAMS: tl.constexpr, HIDDEN: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    await_previous(PDL)
    token = tl.program_id(0).to(tl.int64)
    each = tl.arange(0, triton.next_power_of_2(STREAMS))[:, None]
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    x = _expanded(values, weights, output, token, each, columns, STREAMS, HIDDEN)
    at = expanded + (token * STREAMS + each) * HIDDEN + columns
    tl.store(at, x, (each < STREAMS) & (columns < HIDDEN))


@triton.jit
def _project_few(
    values, weights, output, expanded, weight, partials,
    OUTPUTS: tl.constexpr, STREAMS: tl.constexpr, HIDDEN: tl.constexpr, LINE: tl.constexpr,
    SPLITS: tl.constexpr, TOGETHER: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Expand, and project as a GEMV, which holds its weights before the previous kernel ends."""
    span: tl.constexpr = triton.next_power_of_2((HIDDEN + SPLITS - 1) // SPLITS)
    split, token = tl.program_id(1), tl.program_id(2)
    outputs = tl.program_id(0) * TOGETHER + tl.arange(0, TOGETHER)
    lines = outputs[:, None, None]
    each = tl.arange(0, triton.next_power_of_2(STREAMS))[None, :, None]
    columns = split * span + tl.arange(0, span)[None, None, :]
    inputs, real = each * HIDDEN + columns, (each < STREAMS) & (columns < HIDDEN)
    tile = tl.load(weight + lines * STREAMS * HIDDEN + inputs, (lines < OUTPUTS) & real, 0.0)
    await_previous(PDL)
    x = _expanded(values, weights, output, token, each, columns, STREAMS, HIDDEN)
    if output is not None:
        tl.store(expanded + token * STREAMS * HIDDEN + inputs, x, real & (tl.program_id(0) == 0))
    wide = x.to(tl.float32)
    total = tl.sum(tl.sum(tl.where(lines == OUTPUTS, wide, tile) * wide, 1), 1)
    tl.store(partials + (token * SPLITS + split) * LINE + outputs, total)


@triton.jit
def _element(vector, index):
    return tl.sum(tl.where(tl.arange(0, vector.shape[0]) == index, vector, 0.0), 0)


@triton.jit
def _logit(linear, OUTPUT: tl.constexpr):
    sums, scales, bias = linear
    return _element(sums, OUTPUT) * scales[OUTPUT] + bias[OUTPUT]


@triton.jit
def _collapse_streams(
    values, partials, mixing, weights, norm_weight, norm_eps, normed,
    STREAMS: tl.constexpr, HIDDEN: tl.constexpr, OUTPUTS: tl.constexpr, LINE: tl.constexpr,
    SPLITS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    token, collapses = tl.program_id(0).to(tl.int64), tl.program_id(1) == 0
    outputs, columns = tl.arange(0, LINE), tl.arange(0, triton.next_power_of_2(HIDDEN))
    inside = (columns < HIDDEN) & collapses
    bias, scales = (), ()
    for output in tl.static_range(OUTPUTS):
        bias += (tl.load(mixing.bias + output),)
        scales += (tl.load(mixing.scales + min(output // STREAMS, 2)),)
    gain = tl.load(norm_weight + columns, inside, 0.0)
    await_previous(PDL)
    lines = (token * SPLITS + tl.arange(0, SPLITS)[:, None]) * LINE
    sums = tl.load(partials + lines + outputs[None, :], outputs[None, :] <= OUTPUTS, 0.0)
    streams = ()
    for stream in tl.static_range(STREAMS):
        streams += (tl.load(values + (token * STREAMS + stream) * HIDDEN + columns, inside, 0.0),)
    sums = tl.sum(sums, 0)
    factor = tl.rsqrt(_element(sums, OUTPUTS) / (STREAMS * HIDDEN) + mixing.eps)
    linear = sums * factor, scales, bias
    if collapses:
        total = tl.zeros(columns.shape, tl.float32)
        for stream in tl.static_range(STREAMS):
            gate = tl.sigmoid(_logit(linear, stream)) + mixing.floor
            total += streams[stream].to(tl.float32) * gate
        collapsed = total.to(values.dtype.element_ty)
        tl.store(normed.total + token * HIDDEN + columns, collapsed, inside)
        store_normed(collapsed, gain, norm_eps, token, *normed[1:], HIDDEN)
    elif weights is not None:
        _store_weights(weights + token * (1 + STREAMS) * STREAMS, linear, mixing, STREAMS)


@triton.jit
def _store_weights(weights, linear, mixing, STREAMS: tl.constexpr):
    """Sinkhorn's steps are a long chain, so the matrix is a tuple of scalars, in every thread.

    In a tensor, each sum would cross threads. A step changes only a factor for each row or column.
    """
    matrix, rows = (), ()
    for row in tl.static_range(STREAMS):
        tl.store(weights + row, 2 * tl.sigmoid(_logit(linear, STREAMS + row)))
        logits, peak, total = (), float("-inf"), 0.0
        for column in tl.static_range(STREAMS):
            logits += (_logit(linear, (2 + row) * STREAMS + column),)
            peak = tl.maximum(peak, logits[column])
        for column in tl.static_range(STREAMS):
            total += tl.exp(logits[column] - peak)
        for column in tl.static_range(STREAMS):
            matrix += (tl.exp(logits[column] - peak) * (1 / total) + mixing.floor,)
        rows += (tl.full((), 1, tl.float32),)
    columns = _normalize(matrix, rows, rows, mixing.floor, 1, STREAMS)
    for _ in range(mixing.iterations - 1):
        rows = _normalize(matrix, rows, columns, mixing.floor, STREAMS, 1)
        columns = _normalize(matrix, columns, rows, mixing.floor, 1, STREAMS)
    for cell in tl.static_range(STREAMS * STREAMS):
        weight = matrix[cell] * rows[cell // STREAMS] * columns[cell % STREAMS]
        tl.store(weights + STREAMS + cell, weight)


@triton.jit
def _normalize(matrix, factors, others, floor, STRIDE: tl.constexpr, OTHER_STRIDE: tl.constexpr):
    """The factors of one axis, after each of its lines is divided by its sum."""
    divided = ()
    for line in tl.static_range(len(factors)):
        total = matrix[line * STRIDE] * others[0]
        for other in tl.static_range(1, len(others)):
            total += matrix[line * STRIDE + other * OTHER_STRIDE] * others[other]
        root = tl.rsqrt(total * factors[line] + floor)  # one instruction, and a division is seven
        divided += (factors[line] * root * root,)
    return divided


def collapse_streams(streams: Streams, mixing: Mixing, norm: Norm) -> tuple[Normed, Streams]:
    values, (outputs, inputs), hidden = streams.values, mixing.weight.shape, len(norm.weight)
    tokens, count = len(values), inputs // hidden
    line = max(triton.next_power_of_2(outputs + 1), 16)
    splits = min(triton.next_power_of_2(triton.cdiv(inputs, _DEPTH)), _SPLITS)
    partials = values.new_empty(tokens, splits, line, dtype=torch.float32)
    if tokens <= _FEW_TOKENS:
        values = values if streams.output is None else torch.empty_like(values)
        _project_few[(outputs // _TOGETHER + 1, splits, tokens)](
            *streams, values, mixing.weight, partials, outputs, count, hidden, line, splits,
            _TOGETHER, num_warps=1, **dependent_launch(values),
        )  # fmt: skip
    else:
        values = expand_streams(streams)
        # TF32 holds 16-bit streams exactly, and rounds the weights less than BF16 would.
        precision = "ieee" if values.dtype == torch.float32 else "tf32"
        _project_streams[(triton.cdiv(tokens, _TOKENS), splits)](
            values, mixing.weight, partials, tokens, outputs, inputs, line, _TOKENS, _DEPTH,
            splits, precision, **dependent_launch(values),
        )  # fmt: skip
    normed = empty_normed(values.new_empty(tokens, hidden), norm)
    weights = partials.new_empty(tokens, 1 + count, count) if outputs > count else None
    _collapse_streams[(tokens, 1 if weights is None else 2)](
        values, partials, mixing, weights, norm.weight, norm.eps, normed, count, hidden, outputs,
        line, splits, num_warps=8, **dependent_launch(values),
    )  # fmt: skip
    return normed, Streams(values, weights)


def expand_streams(streams: Streams) -> Tensor:
    values, weights, output = streams
    if weights is None or output is None:
        return values
    (tokens, hidden), expanded = output.shape, torch.empty_like(values)
    _expand_streams[(tokens, triton.cdiv(hidden, _BLOCK))](
        *streams, expanded, weights.shape[2], hidden, _BLOCK, **dependent_launch(output)
    )
    return expanded
