"""Activations in DeepGEMM's layout: a scale for each 128 inputs, and whole tiles per expert."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from aserve.core.quantization import FP8_BLOCK
from aserve.kernels.gemm.triton import find_tile
from aserve.kernels.norm import reference as norm

_TILE = 128  # rows
_ROWS = 16  # to a program that quantizes


@triton.jit(do_not_specialize=["tokens"])
def _lay_out(
    counts, members, owners, sources, places, tokens,
    EXPERTS: tl.constexpr, CHOICES: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    expert, first = find_tile(counts, tl.program_id(0), EXPERTS, TILE)
    within = tl.arange(0, TILE)
    rows = tl.program_id(0) * TILE + within
    real = first + within < tl.load(counts + expert, expert < EXPERTS, 0)
    pairs = tl.load(members + expert * tokens + first + within, real, 0)
    tl.store(owners + rows, tl.where(real, expert, -1))
    tl.store(sources + rows, pairs // CHOICES)
    tl.store(places + pairs, rows, real)


@triton.jit(do_not_specialize=["count", "row_stride", "block_stride"])
def _quantize_blocks(
    x, sources, out, scales, count, row_stride, block_stride,
    GATED: tl.constexpr, LIMIT: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
):  # fmt: skip
    block = tl.program_id(0) % (WIDTH // BLOCK)
    rows = (tl.program_id(0) // (WIDTH // BLOCK) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    columns, inside = block * BLOCK + tl.arange(0, BLOCK)[None, :], rows < count
    source = rows if sources is None else tl.load(sources + rows, inside, 0).to(tl.int64)
    at = x + source * (2 * WIDTH if GATED else WIDTH) + columns
    value = tl.load(at, inside, 0.0).to(tl.float32)
    if GATED:
        up = tl.load(at + WIDTH, inside, 0.0).to(tl.float32)
        if LIMIT > 0:
            value, up = tl.minimum(value, LIMIT), tl.minimum(tl.maximum(up, -LIMIT), LIMIT)
        value *= tl.sigmoid(value) * up
    peak = tl.maximum(tl.max(tl.abs(value), 1, keep_dims=True), norm.SMALLEST_PEAK)
    tl.store(scales + rows * row_stride + block * block_stride, peak / norm.FP8_MAX, inside)
    tl.store(out + rows * WIDTH + columns, value * (norm.FP8_MAX / peak), inside)


def lay_out(counts: Tensor, members: Tensor, experts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's expert or -1, each row's token, and each pair's row."""
    tiles = experts.numel() // _TILE + len(members)
    owners, sources = counts.new_empty(2, tiles * _TILE)
    places = torch.zeros_like(experts)
    _lay_out[(tiles,)](
        counts, members, owners, sources, places, len(experts), len(members), experts.shape[1],
        _TILE,
    )  # fmt: skip
    return owners, sources, places


def quantize_blocks(
    x: Tensor, out: Tensor, scales: Tensor, sources: Tensor | None = None, limit: float = 0.0
) -> tuple[Tensor, Tensor]:
    """Into `out` and `scales`. An `x` of twice the width is a gate beside its up projection.

    Those two pass through SwiGLU, clamped at `limit` unless that is 0.
    """
    count, width = out.shape
    _quantize_blocks[(triton.cdiv(count, _ROWS) * (width // FP8_BLOCK),)](
        x,
        sources,
        out,
        scales,
        count,
        *scales.stride(),
        x.shape[1] > width,
        limit,
        width,
        FP8_BLOCK,
        _ROWS,
    )
    return out, scales
