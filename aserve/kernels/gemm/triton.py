"""One GEMM kernel for linears and for experts, with unquantized or FP8 weights.

It computes the transposed output, weights times activations. Tensor cores need 64 rows in their
left operand but only 8 columns in the right, which suits a few tokens. They also take the left
operand from registers, which is where FP8 weights are widened.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from aserve.kernels.activation.reference import Activation
from aserve.kernels.activation.triton import activated, quantize_rows
from aserve.kernels.dependent_launch import await_previous, dependent_launch, prefetch_to_l2
from aserve.kernels.gemm.expert_groups import ExpertGroups as ExpertGroups
from aserve.kernels.gemm.expert_groups import find_tile as find_tile
from aserve.kernels.gemm.gemv import fits_gemv, gemv
from aserve.kernels.gemm.packed import multiply_packed
from aserve.kernels.gemm.reference import FP8, GemmInput, Matrix
from aserve.kernels.gemm.ring_gemm import ring_gemm
from aserve.kernels.gemm.ring_gemv import fits_ring, ring_gemv
from aserve.kernels.gemm.ring_tiling import fits_ring_gemm
from aserve.kernels.gemm.skinny import fits_skinny
from aserve.kernels.hardware import fitted
from aserve.kernels.norm import reference as norm


class Tiling(NamedTuple):
    rows: int  # tokens
    columns: int  # outputs
    depth: int  # inputs, in bytes
    warps: int
    stages: int
    tma: bool = False  # whether the Tensor Memory Accelerator loads the weights
    fold: int = 1  # split-K within a program: few outputs then still make enough programs
    prefetch: int = 0  # bytes of each row of the weights, fetched while the previous kernel runs


class _Shape(NamedTuple):
    outputs: int
    inputs: int
    experts: int
    fan_out: int  # rows of the output for each row of the input: a token's choices of experts
    gated: bool
    x_scales: int  # for each row of the input: none, one, or one for each tile's depth
    block: int  # inputs that share a scale of the weights


# Tilings, by the largest number of tokens that each is used for. Beyond the last entry, FP8 goes to
# torch._scaled_mm if it can, and the rest takes `_LARGE`.
FEW_OUTPUTS = {
    8: Tiling(16, 64, 512, 4, 4, fold=2, prefetch=1024),
    16: Tiling(32, 64, 256, 4, 6, True, fold=2),
    64: Tiling(32, 64, 256, 4, 6, True),
    128: Tiling(64, 64, 256, 4, 4, True),
    256: Tiling(64, 128, 128, 4, 6, True),
}
MANY_OUTPUTS = {
    8: Tiling(16, 64, 256, 4, 6, prefetch=512),
    16: Tiling(16, 64, 512, 4, 4),
    32: Tiling(32, 64, 256, 4, 4, True),
    64: Tiling(64, 64, 128, 4, 6, True),
}
CUBLAS_FROM = 33  # tokens, with unquantized weights that `ring_gemm` does not take
_FEW = 4096
_FLOAT32 = Tiling(16, 64, 128, 4, 4)  # without tensor cores, large tiles are very slow to compile
_LARGE = Tiling(128, 128, 128, 8, 4, True)


@triton.jit
def _accumulate(
    total, x, x_scale, weights, descriptor, blocks, first, lines, start,
    K: tl.constexpr, BLOCK: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Add the product of `x`, [DEPTH, rows], and these lines of the weights from `start` on."""
    if descriptor is not None:
        tile = descriptor.load([first, start])
    elif K % DEPTH == 0:
        tile = tl.load(weights + lines * K + start + tl.arange(0, DEPTH)[None, :])
    else:
        at = start + tl.arange(0, DEPTH)[None, :]
        tile = tl.load(weights + lines * K + at, at < K, 0.0)
    tile = tile.to(x.dtype)
    if x_scale is None and blocks is None:
        total = tl.dot(tile, x, total, input_precision="ieee")
    else:
        part = tl.dot(tile, x, input_precision="ieee")
        if blocks is not None:
            part *= tl.load(blocks + lines * ((K + BLOCK - 1) // BLOCK) + start // BLOCK)
        if x_scale is not None:
            part *= x_scale
        total += part
    return total


@triton.jit(do_not_specialize=["tokens"])
def _multiply(
    source, matrix, descriptor, target, groups, tokens,
    SHAPE: tl.constexpr, TILE: tl.constexpr, ACTIVATION: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """SHAPE is a `_Shape`, and TILE a `Tiling` whose depth is in numbers."""
    x, x_scales = source
    weights, scales, blocks, bias = matrix
    out, out_scales = target
    counts, members = groups
    N: tl.constexpr = SHAPE.outputs
    K: tl.constexpr = SHAPE.inputs
    GATED: tl.constexpr = SHAPE.gated
    ROWS: tl.constexpr = TILE.rows
    COLUMNS: tl.constexpr = TILE.columns
    DEPTH: tl.constexpr = TILE.depth
    FOLD: tl.constexpr = TILE.fold
    if PDL and TILE.prefetch:
        strip = tl.program_id(0) // tl.cdiv(tokens, ROWS)
        lines = tl.minimum(strip * COLUMNS + tl.arange(0, COLUMNS), N - 1).to(tl.int64)
        prefetch_to_l2(weights + lines * K, TILE.prefetch)
    await_previous(PDL)
    strips: tl.constexpr = (N + COLUMNS - 1) // COLUMNS
    tile, strip = tl.program_id(0) // strips, tl.program_id(0) % strips
    within = tl.arange(0, ROWS)
    if members is None:
        tiles = tl.cdiv(tokens, ROWS)  # neighbours share weights, which outgrow the L2 cache
        tile, strip, expert = tl.program_id(0) % tiles, tl.program_id(0) // tiles, 0
        real = tile * ROWS + within < tokens
        rows = tl.minimum(tile * ROWS + within, tokens - 1)
    elif counts is None:
        expert, real, rows = tl.load(members + tile), within == 0, tile + 0 * within
        if expert < 0:
            return
    else:
        expert, earlier = find_tile(counts, tile, SHAPE.experts, ROWS)
        if expert >= SHAPE.experts:
            return
        places = earlier + within
        count = tl.load(counts + expert)
        real = places < count
        rows = tl.load(members + expert * tokens + tl.minimum(places, count - 1))
    sources = (rows // SHAPE.fan_out).to(tl.int64)[None, :]
    columns = strip * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    base = expert * (2 * N if GATED else N)
    first, lines = base + strip * COLUMNS, (base + tl.minimum(columns, N - 1)).to(tl.int64)
    total = tl.zeros((COLUMNS, ROWS), tl.float32)
    up = tl.zeros((COLUMNS, ROWS), tl.float32)
    for start in range(0, K, DEPTH):
        at = start + tl.arange(0, DEPTH)[:, None]
        if K % DEPTH == 0:
            part = tl.load(x + sources * K + at)
        else:
            part = tl.load(x + sources * K + at, at < K, 0.0)
        scale = None
        if SHAPE.x_scales > 1:
            scale = tl.load(x_scales + sources * SHAPE.x_scales + start // DEPTH)
        total = _accumulate(
            total, part, scale, weights, descriptor, blocks, first, lines, start, K,
            SHAPE.block, DEPTH,
        )  # fmt: skip
        if GATED:
            up = _accumulate(
                up, part, scale, weights, descriptor, blocks, first + N, lines + N, start, K,
                SHAPE.block, DEPTH,
            )  # fmt: skip
    width: tl.constexpr = N // FOLD
    if FOLD > 1:  # keep each part of a line with the same part of a row, and add the parts
        total = tl.where(columns % FOLD == within[None, :] % FOLD, total, 0.0)
        total = total.reshape(COLUMNS // FOLD, FOLD, ROWS // FOLD, FOLD).sum(3).sum(1)
        rows = tile * (ROWS // FOLD) + tl.arange(0, ROWS // FOLD)
        columns = strip * (COLUMNS // FOLD) + tl.arange(0, COLUMNS // FOLD)[:, None]
        real, lines = rows < tokens // FOLD, tl.minimum(columns, width - 1)
        sources = tl.where(real, rows, 0)[None, :]
    if SHAPE.x_scales == 1:
        total *= tl.load(x_scales + sources)
        if GATED:
            up *= tl.load(x_scales + sources)
    if scales is not None:
        total *= tl.load(scales + lines)
        if GATED:
            up *= tl.load(scales + lines + N)
    if bias is not None:
        total += tl.load(bias + lines).to(tl.float32)
        if GATED:
            up += tl.load(bias + lines + N).to(tl.float32)
    if ACTIVATION is not None:
        total = activated(total, up, ACTIVATION)
    if out_scales is not None:
        peak = tl.max(tl.where(columns < N, tl.abs(total), 0.0), 0)
        step = tl.maximum(peak, norm.SMALLEST_PEAK) * (1 / norm.FP8_MAX)
        tl.store(out_scales + rows * strips + strip, step, real)
        total /= step[None, :]
    inside = real[None, :] & (columns < width)
    tl.store(out + rows.to(tl.int64)[None, :] * width + columns, total, inside)


def choose_tiling(tilings: dict[int, Tiling], rows: float) -> Tiling:
    return next((tiling for most, tiling in tilings.items() if rows <= most), _LARGE)


def launch(
    x: Tensor,
    x_scales: Tensor | None,
    matrix: Matrix,
    tiling: Tiling,
    *,
    bias: Tensor | None = None,
    groups: ExpertGroups | None = None,
    activation: Activation | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The output, and its scales if it is FP8. After an activation, it feeds the next GEMM."""
    if matrix.packed:
        return multiply_packed(x, matrix, bias, activation, groups), None
    gated = activation is not None and activation.gated
    if x.dtype == torch.float32:
        tiling = _FLOAT32
    weights, (rows, columns, depth, warps, stages, tma, fold, prefetch) = matrix.values, tiling
    if x.shape[1] % (fold * matrix.block):
        fold = 1
    x, weights = (each.view(-1, each.shape[-1] // fold) for each in (x, weights))
    outputs, inputs = matrix.values.shape[-2] * fold // (1 + gated), x.shape[1]
    depth //= x.element_size()
    x_groups = 0 if x_scales is None else x_scales.shape[1]
    if x_groups > 1:
        depth = triton.next_power_of_2(triton.cdiv(inputs, x_groups))
    if x_groups > 1 or matrix.format == "block fp8":  # a second accumulator takes registers
        rows, depth = min(rows, 64), min(depth, matrix.block)
        stages = 6 if rows <= 32 and columns <= 64 else stages
    descriptor, row_bytes = None, inputs * weights.element_size()
    copyable = row_bytes % 16 == 0
    prefetch = min(prefetch, row_bytes) if copyable else 0
    if tma and copyable:
        descriptor = TensorDescriptor.from_tensor(weights, [columns, depth])
    count, counts, members = groups or (len(x), None, None)
    tokens, experts, tiles = len(x), 1, triton.cdiv(count, rows)
    if counts is not None and members is not None:
        experts, tokens = members.shape
        tiles = min(count, count // rows + experts)
    elif members is not None:
        tiles = count
    strips, narrow = triton.cdiv(outputs, columns), activation is not None and matrix.fp8_inputs
    out = x.new_empty(count // fold, outputs // fold, dtype=FP8 if narrow else matrix.dtype)
    out_scales = x.new_empty(count, strips, dtype=torch.float32) if narrow else None
    fitted(_multiply, (tiles * strips,), x.device)(
        (x, x_scales),
        (weights, matrix.scales, matrix.blocks, bias),
        descriptor,
        (out, out_scales),
        (counts, members),
        tokens,
        _Shape(outputs, inputs, experts, count // len(x), gated, x_groups, matrix.block),
        Tiling(rows, columns, depth, warps, stages, fold=fold, prefetch=prefetch),
        activation,
        num_warps=warps,
        num_stages=stages,
        **dependent_launch(x),
    )
    return out, out_scales


def operands(x: GemmInput, matrix: Matrix) -> tuple[Tensor, Tensor | None]:
    """`x` in the form that the matrix takes, and its scales."""
    if matrix.fp8_inputs and x.fp8 is not None:
        return x.fp8, x.scales
    assert x.plain is not None
    plain = x.plain.contiguous()
    return quantize_rows(plain) if matrix.fp8_inputs else (plain, None)


def fits_fused_gemv(x: Tensor, matrix: Matrix) -> bool:
    """Only the ring has so few programs that each can also quantize the inputs."""
    if fits_ring(x, matrix) or fits_skinny(x, matrix):
        return True
    return fits_gemv(x, matrix) and not matrix.fp8_inputs and not fits_ring_gemm(x, matrix)


def fused_gemv(
    x: GemmInput, matrix: Matrix, bias: Tensor | None, activation: Activation | None
) -> Tensor:
    """In one launch with a pending norm, the inputs' quantization and the activation."""
    return (ring_gemv if fits_ring(x.rows, matrix) else gemv)(x, matrix, bias, activation)


def fused_gemm(
    x: GemmInput, matrix: Matrix, bias: Tensor | None, activation: Activation | None
) -> Tensor:
    return ring_gemm(*operands(x, matrix), matrix, bias, activation)


def multiply(x: GemmInput, matrix: Matrix, bias: Tensor | None) -> Tensor:
    if fits_fused_gemv(x.rows, matrix):
        return fused_gemv(x, matrix, bias, None)
    if fits_ring_gemm(x.rows, matrix):
        return fused_gemm(x, matrix, bias, None)
    rows, scales = operands(x, matrix)
    if fits_gemv(rows, matrix):
        return gemv(GemmInput(None, rows, scales), matrix, bias)
    weights = matrix.values
    widens = matrix.format == "plain" and matrix.dtype != weights.dtype  # as a router does
    if widens and len(rows) >= CUBLAS_FROM and rows.is_cuda:
        out = torch.mm(rows, weights.T, out_dtype=matrix.dtype)
        return out if bias is None else out.add_(bias)
    tilings = FEW_OUTPUTS if len(weights) <= _FEW else MANY_OUTPUTS
    if (
        scales is not None
        and matrix.scales is not None
        and len(rows) > max(tilings)
        and rows.is_cuda
        and matrix.dtype == torch.bfloat16
        and not any(size % 16 for size in weights.shape)
    ):
        return torch._scaled_mm(
            rows, weights.T, scales, matrix.scales[None], bias, None, matrix.dtype, True
        )
    return launch(rows, scales, matrix, choose_tiling(tilings, len(rows)), bias=bias)[0]
