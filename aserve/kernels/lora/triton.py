"""Two launches for a linear, however many adapters the step has and parts the linear has.

A program takes one tile of tokens, which share an adapter. Decodes give few tiles, so the first
kernel splits the inputs among programs, and the second adds up their partial sums as it loads them.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.activation.reference import Activation
from aserve.kernels.activation.triton import activated
from aserve.kernels.dependent_launch import await_previous, dependent_launch
from aserve.kernels.gemm.reference import GemmInput
from aserve.kernels.lora.reference import LoraStacks, LoraWork, lora_input


class Tiling(NamedTuple):
    ranks: int  # the most rows of A for one program
    depth: int  # bytes of each row that it loads at a time
    splits: int  # the most programs that share a row
    stages: int
    columns: int  # of the result, for one program of the expansion
    warps: int  # of that program


# By the height of the tiles. Small steps wait for latency, and large ones for memory.
TILINGS = {16: Tiling(16, 512, 8, 4, 128, 4), 64: Tiling(64, 256, 2, 3, 128, 8)}


@triton.jit
def _find_tile(order, tiles, tile, ROWS: tl.constexpr):
    """Its slot, its number of tokens, those tokens, and which of its rows hold one."""
    slot, count = tl.load(tiles + 3 * tile), tl.load(tiles + 3 * tile + 2)
    real = tl.arange(0, ROWS)[:, None] < count
    rows = tl.load(order + tl.load(tiles + 3 * tile + 1) + tl.arange(0, ROWS)[:, None], real, 0)
    return slot.to(tl.int64), count, rows.to(tl.int64), real


@triton.jit
def _lora_shrink(
    x, x_scales, a, shrunk, order, tiles, K: tl.constexpr, WIDTH: tl.constexpr,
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
    splits: tl.constexpr = (K + CHUNK - 1) // CHUNK
    tl.store(shrunk + (rows * splits + split) * WIDTH + ranks, total, real & (ranks < WIDTH))


@triton.jit
def _expanded(
    out, shrunk, b, slot, rows, real, first, END: tl.constexpr, ENDS: tl.constexpr,
    PARTS: tl.constexpr, RANK: tl.constexpr, RANKS: tl.constexpr, SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
):  # fmt: skip
    """The GEMM's output plus the adapter's, in a strip of columns that may span several parts."""
    N: tl.constexpr = ENDS[PARTS - 1]
    columns = first + tl.arange(0, COLUMNS)[None, :]
    base = tl.load(out + rows * N + columns, real & (columns < END), 0.0)
    owners, low, high = tl.zeros_like(columns), 0, 1
    for part in tl.static_range(PARTS - 1):
        owners += (columns >= ENDS[part]).to(tl.int32)
        low += (first >= ENDS[part]).to(tl.int32)
        high += (first + COLUMNS > ENDS[part]).to(tl.int32)
    total = tl.zeros(base.shape, tl.float32)
    blocks: tl.constexpr = RANK // RANKS
    for block in range(low * blocks, tl.where(slot < 0, 0, high * blocks)):
        ranks = block % blocks * RANKS + tl.arange(0, RANKS)[:, None]
        own = (owners == block // blocks) & (columns < END)
        weights = tl.load(b + (slot * N + columns) * RANK + ranks, own, 0.0)
        at = shrunk + rows * (SPLITS * PARTS * RANK) + block * RANKS + tl.arange(0, RANKS)[None, :]
        low_rank = tl.load(at, real, 0.0)
        for split in tl.static_range(1, SPLITS):
            low_rank += tl.load(at + split * PARTS * RANK, real, 0.0)
        total = tl.dot(low_rank.to(weights.dtype), weights, total, input_precision="ieee")
    return total + base.to(tl.float32)


@triton.jit
def _lora_expand(
    out, shrunk, b, result, order, tiles, WIDTH: tl.constexpr, ENDS: tl.constexpr,
    PARTS: tl.constexpr, RANK: tl.constexpr, RANKS: tl.constexpr, SPLITS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, ACTIVATION: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    slot, count, rows, real = _find_tile(order, tiles, tl.program_id(1), ROWS)
    await_previous(PDL)
    if slot < 0 if ACTIVATION is None else count == 0:
        return
    first = tl.program_id(0) * COLUMNS
    total = _expanded(
        out, shrunk, b, slot, rows, real, first, WIDTH, ENDS, PARTS, RANK, RANKS, SPLITS, COLUMNS
    )
    if ACTIVATION is not None:
        up = total
        if ACTIVATION.gated:
            up = _expanded(
                out, shrunk, b, slot, rows, real, first + WIDTH, 2 * WIDTH, ENDS, PARTS, RANK,
                RANKS, SPLITS, COLUMNS,
            )  # fmt: skip
        total = activated(total, up, ACTIVATION)
    columns = first + tl.arange(0, COLUMNS)[None, :]
    tl.store(result + rows * WIDTH + columns, total, real & (columns < WIDTH))


def lora_shrink(x: GemmInput, stacks: LoraStacks, work: LoraWork) -> Tensor:
    (values, scales), tiling = lora_input(x), TILINGS[work.height]
    _, parts, rank, inputs = stacks.a.shape
    width, depth = parts * rank, tiling.depth // stacks.a.element_size()
    chunk = triton.cdiv(inputs, tiling.splits * depth) * depth
    ranks, splits = min(triton.next_power_of_2(width), tiling.ranks), triton.cdiv(inputs, chunk)
    shrunk = values.new_empty(len(values), splits, width, dtype=torch.float32)
    _lora_shrink[(triton.cdiv(width, ranks), splits, len(work.tiles))](
        values.contiguous(), scales, stacks.a, shrunk, work.order, work.tiles, inputs, width,
        chunk, work.height, ranks, depth, num_stages=tiling.stages, **dependent_launch(values),
    )  # fmt: skip
    return shrunk


def lora_expand(
    out: Tensor, shrunk: Tensor, stacks: LoraStacks, work: LoraWork, activation: Activation | None
) -> Tensor:
    tiling, rank, out = TILINGS[work.height], stacks.b.shape[2], out.contiguous()
    halves = 2 if activation and activation.gated else 1
    width, columns = out.shape[1] // halves, tiling.columns
    result = out.new_empty(len(out), width) if halves == 2 else out
    _lora_expand[(triton.cdiv(width, columns), len(work.tiles))](
        out, shrunk, stacks.b, result, work.order, work.tiles, width, tl.constexpr(stacks.ends),
        len(stacks.ends), rank, 16 if rank % 32 else 32, shrunk.shape[1], work.height, columns,
        activation, num_warps=tiling.warps, num_stages=1, **dependent_launch(out),
    )  # fmt: skip
    return result
