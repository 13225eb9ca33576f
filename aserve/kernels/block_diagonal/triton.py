"""FP8 weights are widened in registers, so the kernel computes the transposed output."""

import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.block_diagonal import reference
from aserve.kernels.dependent_launch import await_previous, dependent_launch
from aserve.kernels.gemm.gemv import fits_gemv, gemv
from aserve.kernels.gemm.reference import GemmInput, Matrix
from aserve.kernels.gemm.triton import Tiling, choose_tiling
from aserve.kernels.hardware import fitted

# By the largest number of tokens. The depth is in inputs, and is no more than share a scale.
TILINGS = {
    16: Tiling(16, 64, 128, 4, 8),
    128: Tiling(64, 64, 128, 4, 4),
    1 << 31: Tiling(256, 128, 64, 8, 4),
}
_FLOAT32 = Tiling(16, 64, 32, 4, 2)  # without tensor cores, large tiles are very slow to compile


@triton.jit(do_not_specialize=["tokens"])
def _multiply_by_group(
    x, weights, scales, blocks, out, tokens,
    N: tl.constexpr, K: tl.constexpr, GROUPS: tl.constexpr, BLOCK: tl.constexpr,
    TILE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """N counts one group's outputs."""
    ROWS: tl.constexpr = TILE.rows
    COLUMNS: tl.constexpr = TILE.columns
    DEPTH: tl.constexpr = TILE.depth
    await_previous(PDL)
    group = tl.program_id(2)
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    rows = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)[None, :]
    lines = group * N + tl.minimum(columns, N - 1)
    x += (tl.minimum(rows, tokens - 1) * GROUPS + group) * K
    total = tl.zeros((COLUMNS, ROWS), tl.float32)
    for start in range(0, K, DEPTH):
        at = start + tl.arange(0, DEPTH)
        part = tl.load(x + at[:, None], at[:, None] < K, 0.0)
        tile = tl.load(weights + lines * K + at[None, :], at[None, :] < K, 0.0).to(tl.float32)
        if blocks is not None:
            tile *= tl.load(blocks + lines * ((K + BLOCK - 1) // BLOCK) + start // BLOCK)
        total = tl.dot(tile.to(part.dtype), part, total, input_precision="ieee")
    if scales is not None:
        total *= tl.load(scales + lines)
    tl.store(out + (rows * GROUPS + group) * N + columns, total, (rows < tokens) & (columns < N))


def multiply_by_group(x: Tensor, matrix: Matrix) -> Tensor:
    if fits_gemv(x, matrix):
        return gemv(GemmInput(x), matrix._replace(fp8_inputs=False), None)
    if matrix.format == "plain":
        return reference.multiply_by_group(x, matrix)  # which is cuBLAS
    (tokens, groups, inputs), out = x.shape, x.new_empty(len(x), len(matrix.values))
    tiling = _FLOAT32 if x.element_size() > 2 else choose_tiling(TILINGS, tokens)
    outputs = out.shape[1] // groups
    grid = triton.cdiv(outputs, tiling.columns), triton.cdiv(tokens, tiling.rows), groups
    fitted(_multiply_by_group, grid, x.device)(
        x, matrix.values, matrix.scales, matrix.blocks, out, tokens, outputs, inputs, groups,
        matrix.block, tiling, num_warps=tiling.warps, num_stages=tiling.stages,
        **dependent_launch(x),
    )  # fmt: skip
    return out
