"""The grouped GEMM of experts in MXFP4, which expands their weights in registers.

Like the GEMM of the other formats, it computes weights times activations, the transposed output.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.activation.reference import Activation
from aserve.kernels.activation.triton import activated
from aserve.kernels.dependent_launch import await_previous, dependent_launch
from aserve.kernels.gemm.reference import Matrix
from aserve.kernels.gemm.triton import ExpertGroups, Tiling, choose_tiling, find_tile
from aserve.kernels.hardware import fits_large_tiles, fitted, unpacked_strip

# By the largest number of tokens for the average expert. Here a depth is in inputs, and columns
# count gates and ups alike. Weights are small to fetch, so large tiles take more of them than rows.
TILINGS = {
    10: Tiling(16, 64, 256, 4, 3),
    20: Tiling(32, 128, 128, 8, 4),
    96: Tiling(64, 128, 128, 4, 3),
    200: Tiling(128, 256, 128, 8, 3),
    1 << 31: Tiling(256, 128, 128, 8, 3),
}
_LONE = Tiling(16, 64, 256, 4, 4)  # one token makes few programs, so each fetches further ahead
_SIZES = {64: 2, 128: 3, 256: 3}  # of tiles, by the rows of a full one
_FLOAT32 = Tiling(16, 32, 128, 4, 2)  # without tensor cores, large tiles are very slow to compile


@triton.jit
def _pair(words, exponents, NIBBLE: tl.constexpr, DTYPE: tl.constexpr, NATIVE: tl.constexpr):
    """The two weights in each word's nibbles NIBBLE and NIBBLE + 4, along a new last axis."""
    # The product holds each code twice: once with its sign in place, and once with its magnitude.
    shift: tl.constexpr = 4 * (NIBBLE % 2)
    bits = (words >> 8 * (NIBBLE // 2) & 0x000F000F << shift) * (0x1040 >> shift) & 0x81C081C0
    if NATIVE:
        low, high = tl.inline_asm_elementwise(
            "{.reg .b32 z, p; mov.b32 z, 0x80008000; fma.rn.bf16x2 p, $2, $3, z; "
            "mov.b32 {$0, $1}, p;}",
            "=h,=h,r,r", [bits, exponents * 0x00800080], (tl.bfloat16, tl.bfloat16), True, 1,
        )  # fmt: skip
    else:
        step = (exponents << 23).to(tl.float32, bitcast=True)
        low = ((bits << 16).to(tl.float32, bitcast=True) * step).to(DTYPE)
        high = ((bits & 0xFFFF0000).to(tl.float32, bitcast=True) * step).to(DTYPE)
    return tl.join(low, high)


@triton.jit
def expand_blocks(words, exponents, DTYPE: tl.constexpr, NATIVE: tl.constexpr):
    """The weights, [lines, inputs], from `words` of [lines, blocks, 4] and each one's exponent."""
    even = tl.join(
        _pair(words, exponents, 0, DTYPE, NATIVE), _pair(words, exponents, 2, DTYPE, NATIVE)
    )
    odd = tl.join(
        _pair(words, exponents, 1, DTYPE, NATIVE), _pair(words, exponents, 3, DTYPE, NATIVE)
    )
    return tl.join(even, odd).permute(0, 1, 4, 5, 2, 3).reshape(words.shape[0], 32 * words.shape[1])


@triton.jit
def _load_tile(
    weights, blocks, lines, start, K: tl.constexpr, DEPTH: tl.constexpr, DTYPE: tl.constexpr,
    NATIVE: tl.constexpr,
):  # fmt: skip
    """These lines of the weights, [lines, DEPTH], from input `start` on.

    Triton loads the words straight into the tensor cores' layout only if all that follows is made
    of loads, constants and views. With a `tl.arange`, the tile would pass through shared memory.
    """
    height: tl.constexpr = lines.shape[0]
    depth: tl.constexpr = DEPTH // 32  # in blocks
    quads: tl.constexpr = DEPTH // 128  # words of exponents
    all_quads: tl.constexpr = (K + 127) // 128
    at = start // 8 + tl.arange(0, DEPTH // 8)[None, :]
    words = tl.load(weights + lines * (K // 8) + at, at < K // 8, 0).to(tl.uint32, bitcast=True)
    quad = start // 128 + tl.arange(0, quads)[None, :]
    packed = tl.load(blocks + lines * all_quads + quad, quad < all_quads, 0)
    packed = packed.to(tl.uint32, bitcast=True)
    exponents = tl.join(tl.join(packed, packed >> 16), tl.join(packed >> 8, packed >> 24)) & 255
    words, exponents = words.reshape(height, depth, 4), exponents.reshape(height, depth, 1)
    return expand_blocks(words, exponents, DTYPE, NATIVE)


@triton.jit
def _multiply_tile(
    x, matrix, out, expert, strip, rows, real,
    N: tl.constexpr, K: tl.constexpr, FAN_OUT: tl.constexpr, TILE: tl.constexpr,
    ACTIVATION: tl.constexpr, NATIVE: tl.constexpr,
):  # fmt: skip
    weights, scales, blocks, bias = matrix
    halves: tl.constexpr = 1 if ACTIVATION is None else 2
    ROWS: tl.constexpr = rows.shape[0]
    LINES: tl.constexpr = TILE.columns
    DEPTH: tl.constexpr = TILE.depth
    width: tl.constexpr = LINES // halves
    # Eight gates alternate with their eight ups: a thread's accumulators then hold both of a pair.
    each = tl.arange(0, LINES)[:, None]
    column = tl.minimum(strip * width + each // (8 * halves) * 8 + each % 8, N - 1)
    lines = each // 8 % halves * N + column
    first = expert.to(tl.int64) * halves * N
    weights += first * (K // 8)
    blocks += first * ((K + 127) // 128)
    x += (rows // FAN_OUT).to(tl.int64)[None, :] * K
    total = tl.zeros((LINES, ROWS), tl.float32)
    for start in range(0, K, DEPTH):
        at = start + tl.arange(0, DEPTH)[:, None]
        part = tl.load(x + at, real[None, :] & (at < K), 0.0)
        expanded = _load_tile(weights, blocks, lines, start, K, DEPTH, part.dtype, NATIVE)
        total = tl.dot(expanded, part, total, input_precision="ieee")
    total *= tl.load(scales + first + lines)
    if bias is not None:
        total += tl.load(bias + first + lines).to(tl.float32)
    if ACTIVATION is not None:
        gate, up = total.reshape(LINES // 16, 2, 8, ROWS).permute(0, 2, 3, 1).split()
        total = activated(gate, up, ACTIVATION).reshape(width, ROWS)
    columns = strip * width + tl.arange(0, width)[:, None]
    tl.store(out + rows.to(tl.int64)[None, :] * N + columns, total, real[None, :] & (columns < N))


@triton.jit(do_not_specialize=["tokens"])
def _multiply_mxfp4(
    x, matrix, out, groups, tokens,
    N: tl.constexpr, K: tl.constexpr, EXPERTS: tl.constexpr, FAN_OUT: tl.constexpr,
    TILE: tl.constexpr, SIZES: tl.constexpr, ACTIVATION: tl.constexpr, NATIVE: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """N counts outputs. With an ACTIVATION, an expert has N gates above N ups.

    An expert's last tile is mostly padding, so it takes the least of SIZES halvings that holds it.
    """
    counts, members = groups
    strips: tl.constexpr = (N * (1 if ACTIVATION is None else 2) + TILE.columns - 1) // TILE.columns
    await_previous(PDL)
    tile, strip = tl.program_id(0) // strips, tl.program_id(0) % strips
    if counts is None:
        expert, left = tl.load(members + tile), 1
        if expert < 0:
            return
    else:
        expert, earlier = find_tile(counts, tile, EXPERTS, TILE.rows)
        if expert >= EXPERTS:
            return
        left = tl.minimum(tl.load(counts + expert) - earlier, TILE.rows)
    for size in tl.static_range(SIZES):
        if (left <= TILE.rows >> size) & ((size == SIZES - 1) | (left > TILE.rows >> size + 1)):
            within = tl.arange(0, TILE.rows >> size)
            if counts is None:
                rows = tile + 0 * within
            else:
                rows = tl.load(members + expert * tokens + earlier + within, within < left, 0)
            _multiply_tile(
                x, matrix, out, expert, strip, rows, within < left, N, K, FAN_OUT, TILE,
                ACTIVATION, NATIVE,
            )  # fmt: skip


def multiply_mxfp4(
    x: Tensor, stack: Matrix, groups: ExpertGroups, activation: Activation | None = None
) -> Tensor:
    """A row for each pair of a token and an expert. An activation must be a gated one."""
    (experts, lines, _), (pairs, counts, members) = stack.values.shape, groups
    tiling = _LONE if counts is None else choose_tiling(TILINGS, pairs / experts)
    if x.dtype == torch.float32:
        tiling = _FLOAT32
    elif tiling.rows > 64 and not fits_large_tiles(x.device):
        tiling = choose_tiling(TILINGS, 64)
    else:
        columns, warps = unpacked_strip(x.device, tiling.columns, tiling.warps)
        tiling = tiling._replace(columns=columns, warps=warps)
    tiles = pairs if counts is None else min(pairs, pairs // tiling.rows + experts)
    out = x.new_empty(pairs, lines // 2 if activation else lines)
    fitted(_multiply_mxfp4, (tiles * triton.cdiv(lines, tiling.columns),), x.device)(
        x, (stack.values, stack.scales, stack.blocks, stack.bias), out, (counts, members),
        members.shape[1], out.shape[1], x.shape[1], experts, pairs // len(x), tiling,
        _SIZES.get(tiling.rows, 1), activation, x.dtype == torch.bfloat16, num_warps=tiling.warps,
        num_stages=tiling.stages, **dependent_launch(x),
    )  # fmt: skip
    return out
