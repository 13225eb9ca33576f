"""GEMMs with unquantized weights. cuBLAS takes the sizes at which it is fastest."""

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from aserve.kernels.activation.reference import Activation
from aserve.kernels.activation.triton import activate, activated
from aserve.kernels.gemm.packed import multiply_packed, widened, widens
from aserve.kernels.gemm.reference import GemmInput, Matrix
from aserve.kernels.gemm.ring_tiling import fits_ring_gemm
from aserve.kernels.gemm.triton import CUBLAS_FROM, multiply
from aserve.kernels.hardware import HOPPER, capability, fits_large_tiles, fitted, multiprocessors

_FUSED_FROM = 1024  # tokens
_ROWS, _COLUMNS, _DEPTH = 128, 128, 64
_BAND = 16  # tiles of rows, which stay in the L2 cache while the weights pass


@triton.jit(do_not_specialize=["tokens"])
def _fused(
    x, weights, out, tokens, N: tl.constexpr, K: tl.constexpr, BAND: tl.constexpr,
    ACTIVATION: tl.constexpr,
):  # fmt: skip
    """A program takes tile after tile, and loads the next one's operands while it stores."""
    rows: tl.constexpr = out.block_shape[0]
    columns: tl.constexpr = weights.block_shape[1]
    depth: tl.constexpr = x.block_shape[1]
    strips: tl.constexpr = (N + columns - 1) // columns
    tiles = tl.cdiv(tokens, rows)
    for index in tl.range(tl.program_id(0), tiles * strips, tl.num_programs(0), flatten=True):
        first, within = index // (BAND * strips) * BAND, index % (BAND * strips)
        height = tl.minimum(tiles - first, BAND)
        row, column = (first + within % height) * rows, within // height * columns
        total = tl.zeros((rows, 2 * columns), tl.float32)
        for start in range(0, K, depth):
            both = weights.load([0, column, start]).reshape(2 * columns, depth)
            total = tl.dot(x.load([row, start]), both.T, total)
        low, high = total.reshape(rows, 2, columns).permute(0, 2, 1).split()
        if ACTIVATION.gated:
            out.store([row, column], activated(low, high, ACTIVATION).to(out.dtype))
        else:
            low, high = activated(low, low, ACTIVATION), activated(high, high, ACTIVATION)
            out.store([row, 0, column], low.to(out.dtype).reshape(out.block_shape))
            out.store([row, 1, column], high.to(out.dtype).reshape(out.block_shape))


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    matrix = Matrix.plain(weight)
    if (len(x) >= CUBLAS_FROM and not fits_ring_gemm(x, matrix)) or x.element_size() > 2:
        return F.linear(x, weight, bias)
    return multiply(GemmInput(x), matrix, bias)


def _fills_waves(x: Tensor, half: int) -> bool:
    """Whether the fused kernel's tiles keep Hopper as busy as the smaller ones of cuBLAS would."""
    strips, programs = triton.cdiv(half, _COLUMNS), multiprocessors(x.device)
    waves = triton.cdiv(triton.cdiv(len(x), _ROWS) * strips, programs)
    filled: float = len(x) * strips / (waves * programs * _ROWS) if waves else 0.0
    return filled >= 0.8 and capability(x.device) == HOPPER


def activated_linear(x: Tensor, weight: Tensor, activation: Activation) -> Tensor:
    """An MLP's first GEMM and its activation. A large step fuses them, and stores only the end.

    A tile takes the same columns from both halves of the weight, which with a gate belong together.
    """
    half, inputs = len(weight) // 2, weight.shape[1]
    copyable = x.element_size() == 2 and len(weight) % 16 == inputs % 8 == 0
    pays = len(x) >= _FUSED_FROM or _fills_waves(x, half)
    if not pays or not copyable or not fits_large_tiles(x.device):
        return activate(linear(x, weight, None), activation)
    halves = () if activation.gated else (2,)
    out = x.new_empty(len(x), *halves, half)
    fitted(_fused, (multiprocessors(x.device),), x.device)(
        TensorDescriptor.from_tensor(x, [_ROWS, _DEPTH]),
        TensorDescriptor.from_tensor(weight.view(2, half, inputs), [2, _COLUMNS, _DEPTH]),
        TensorDescriptor.from_tensor(out, [_ROWS, *[1] * len(halves), _COLUMNS]),
        len(x), half, inputs, _BAND, activation, num_warps=8, num_stages=4,
    )  # fmt: skip
    return out.flatten(1)


def activated_packed(x: Tensor, matrix: Matrix, activation: Activation) -> Tensor:
    """The same with INT4 or NVFP4 weights, which a large step widens first."""
    x = x.contiguous()
    if widens(x, matrix):
        return activated_linear(*widened(x, matrix), activation)
    return multiply_packed(x, matrix, None, activation)
