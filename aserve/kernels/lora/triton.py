"""Three launches for a linear, however many adapters the step has and parts the linear has.

A program takes one tile of tokens, which share an adapter. A step has few tiles, so the shrink
splits the inputs among programs, and a small kernel adds up their sums before the expansion.
"""

from itertools import pairwise
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.activation.reference import Activation
from aserve.kernels.activation.triton import activated
from aserve.kernels.dependent_launch import await_previous, dependent_launch
from aserve.kernels.gemm.reference import GemmInput
from aserve.kernels.gemm.split_k import add_splits
from aserve.kernels.lora.reference import LoraStacks, LoraWork, lora_input


class Tiling(NamedTuple):
    ranks: int  # the most rows of A for one program
    depth: int  # bytes of each row that it loads at a time
    splits: int  # the most programs that share a row
    stages: int
    columns: int  # of the result, for one program of the expansion
    warps: int  # of that program


# By the height of the tiles. Small steps wait for latency, and large ones for memory.
TILINGS = {16: Tiling(16, 512, 16, 4, 256, 4), 64: Tiling(64, 256, 4, 3, 128, 8)}


@triton.jit
def _find_tile(order, tiles, tile, ROWS: tl.constexpr):
    """Its slot, its number of tokens, those tokens, and which of its rows hold one."""
    slot, count = tl.load(tiles + 3 * tile), tl.load(tiles + 3 * tile + 2)
    real = tl.arange(0, ROWS)[:, None] < count
    rows = tl.load(order + tl.load(tiles + 3 * tile + 1) + tl.arange(0, ROWS)[:, None], real, 0)
    return slot.to(tl.int64), count, rows.to(tl.int64), real


@triton.jit(do_not_specialize=["tokens"])
def _lora_shrink(
    x, x_scales, a, sums, order, tiles, tokens, K: tl.constexpr, WIDTH: tl.constexpr,
    CHUNK: tl.constexpr, ROWS: tl.constexpr, RANKS: tl.constexpr, DEPTH: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    slot, _, rows, real = _find_tile(order, tiles, tl.program_id(2), ROWS)
    await_previous(PDL)
    if slot < 0:
        return
    ranks, split = tl.program_id(0) * RANKS + tl.arange(0, RANKS)[None, :], tl.program_id(1)
    total = tl.zeros((ROWS, RANKS), tl.float32)
    for start in range(0, CHUNK, DEPTH):
        at = split * CHUNK + start + tl.arange(0, DEPTH)
        part = tl.load(x + rows * K + at[None, :], real & (at[None, :] < K), 0.0)
        inside = (at[:, None] < K) & (ranks < WIDTH)
        weights = tl.load(a + (slot * WIDTH + ranks) * K + at[:, None], inside, 0.0)
        total = tl.dot(part.to(weights.dtype), weights, total, input_precision="ieee")
    if x_scales is not None:
        total *= tl.load(x_scales + rows)
    tl.store(sums + (split * tokens + rows) * WIDTH + ranks, total, real & (ranks < WIDTH))


@triton.jit
def _find_strip(strip, ENDS: tl.constexpr, PARTS: tl.constexpr, COLUMNS: tl.constexpr):
    """Its part, its columns, and which of them are inside that part."""
    part, first, end = 0, strip * COLUMNS, ENDS[0]
    for later in tl.static_range(1, PARTS):
        past = first >= end
        part += past.to(tl.int32)
        first = tl.where(past, ENDS[later - 1] + (first - end) // COLUMNS * COLUMNS, first)
        end = tl.where(past, ENDS[later], end)
    columns = first + tl.arange(0, COLUMNS)[None, :]
    return part, columns, columns < end


@triton.jit
def _lora_expand(
    out, shrunk, b, result, order, tiles, WIDTH: tl.constexpr, ENDS: tl.constexpr,
    PARTS: tl.constexpr, RANK: tl.constexpr, RANKS: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, ACTIVATION: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """With a gated ACTIVATION, WIDTH gates are in the first part and WIDTH ups in the last.

    The loads all come before the first product, so that a program waits for memory only once.
    """
    N: tl.constexpr = ENDS[PARTS - 1]
    GATED: tl.constexpr = WIDTH < N
    slot, count, rows, real = _find_tile(order, tiles, tl.program_id(1), ROWS)
    if GATED:
        part, columns, inside = _find_strip(tl.program_id(0), (WIDTH,), 1, COLUMNS)
    else:
        part, columns, inside = _find_strip(tl.program_id(0), ENDS, PARTS, COLUMNS)
    own_columns, own_rows = inside & (slot >= 0), real & (slot >= 0)
    b += (slot * N + columns) * RANK + tl.arange(0, RANKS)[:, None]
    weights = tl.load(b, own_columns, 0.0)
    up_weights = tl.load(b + WIDTH * RANK, own_columns, 0.0) if GATED else weights
    await_previous(PDL)
    if slot < 0 if ACTIVATION is None else count == 0:
        return
    base = tl.load(out + rows * N + columns, real & inside, 0.0)
    up_base = tl.load(out + rows * N + WIDTH + columns, real & inside, 0.0) if GATED else base
    shrunk += (rows * PARTS + part) * RANK + tl.arange(0, RANKS)[None, :]
    total, up = tl.zeros(base.shape, tl.float32), tl.zeros(base.shape, tl.float32)
    for start in range(0, RANK, RANKS):
        if start > 0:
            weights = tl.load(b + start, own_columns, 0.0)
            if GATED:
                up_weights = tl.load(b + WIDTH * RANK + start, own_columns, 0.0)
        low = tl.load(shrunk + start, own_rows, 0.0)
        if GATED:
            up_low = tl.load(shrunk + (PARTS - 1) * RANK + start, own_rows, 0.0)
            up = tl.dot(up_low, up_weights, up, input_precision="ieee")
        total = tl.dot(low, weights, total, input_precision="ieee")
    total += base.to(tl.float32)
    if ACTIVATION is not None:
        total = activated(total, up + up_base.to(tl.float32), ACTIVATION)
    tl.store(result + rows * WIDTH + columns, total, real & inside)


def lora_shrink(x: GemmInput, stacks: LoraStacks, work: LoraWork) -> Tensor:
    (values, scales), tiling = lora_input(x), TILINGS[work.height]
    _, parts, rank, inputs = stacks.a.shape
    width, depth = parts * rank, tiling.depth // stacks.a.element_size()
    chunk = triton.cdiv(inputs, tiling.splits * depth) * depth
    ranks, splits = min(triton.next_power_of_2(width), tiling.ranks), triton.cdiv(inputs, chunk)
    sums = values.new_empty(splits, len(values), width, dtype=torch.float32)
    _lora_shrink[(triton.cdiv(width, ranks), splits, len(work.tiles))](
        values.contiguous(), scales, stacks.a, sums, work.order, work.tiles, len(values), inputs,
        width, chunk, work.height, ranks, depth, num_stages=tiling.stages,
        **dependent_launch(values),
    )  # fmt: skip
    return add_splits(sums, None, stacks.a.new_empty(len(values), width))


def lora_expand(
    out: Tensor, shrunk: Tensor, stacks: LoraStacks, work: LoraWork, activation: Activation | None
) -> Tensor:
    tiling, rank, out = TILINGS[work.height], stacks.b.shape[2], out.contiguous()
    halves = 2 if activation and activation.gated else 1
    width, columns = out.shape[1] // halves, tiling.columns
    result = out.new_empty(len(out), width) if halves == 2 else out
    sizes = [width] if halves == 2 else [end - start for start, end in pairwise((0, *stacks.ends))]
    _lora_expand[(sum(triton.cdiv(size, columns) for size in sizes), len(work.tiles))](
        out, shrunk, stacks.b, result, work.order, work.tiles, width, tl.constexpr(stacks.ends),
        len(stacks.ends), rank, 16 if rank % 32 else 32, work.height, columns, activation,
        num_warps=tiling.warps, num_stages=1, **dependent_launch(out),
    )  # fmt: skip
    return result
