"""A weight matrix in any format, and the reference GEMM, which dequantizes it first."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from aserve.core.quantization import FP4_BLOCK, FP8_BLOCK, MX_BLOCK, FormatName
from aserve.kernels.gemm import mxfp4_layout, packed_layout
from aserve.kernels.norm.reference import FP8_MAX, SMALLEST_PEAK, Norm, quantize_rows

FP8 = torch.float8_e4m3fn
_SCALES_TRIED = 8
_FP4_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


class PendingNorm(NamedTuple):
    """An `add_norm` that is left to the GEMV after it."""

    x: Tensor
    residual: Tensor | None
    norm: Norm
    total: Tensor  # where the GEMV writes the sum of the two


class GemmInput(NamedTuple):
    """Activations, [tokens, inputs]: unquantized, in FP8 with a scale for each token, or both."""

    plain: Tensor | None
    fp8: Tensor | None = None
    scales: Tensor | None = None  # [tokens, 1]
    pending: PendingNorm | None = None  # then `plain` is empty until the GEMV has run

    @property
    def rows(self) -> Tensor:
        """In whichever form there is."""
        rows = self.fp8 if self.plain is None else self.plain
        assert rows is not None
        return rows

    def for_gemv(self, matrix: "Matrix") -> tuple[Tensor, Tensor | None, tuple[object, ...]]:
        """The rows to read, their scales, and the residual, weight, eps and outputs of a norm."""
        if self.pending is not None:
            x, residual, (weight, eps, _), total = self.pending
            return x, None, (residual, weight, eps, total, self.plain)
        if matrix.fp8_inputs and self.fp8 is not None:
            return self.fp8, self.scales, (None,) * 5
        return self.rows.contiguous(), None, (None,) * 5


class Matrix(NamedTuple):
    """[outputs, inputs], or a stack of those. A weight is its value times the scales there are.

    MXFP4 has the layout of `mxfp4_layout`, and INT4 and NVFP4 that of `packed_layout`.
    """

    format: FormatName
    values: Tensor  # floats, FP8, or words of 4-bit codes
    scales: Tensor | None  # one for each output
    blocks: Tensor | None  # one for each output and block of inputs
    dtype: torch.dtype  # of the GEMM's output
    fp8_inputs: bool = False  # whether activations are quantized too
    tiles: Tensor | None = None  # for DeepGEMM: `blocks` with one row for each block of outputs
    bias: Tensor | None = None  # of a stack of experts
    inputs: int = 0  # of a packed matrix, whose columns are padded
    order: Tensor | None = None  # of INT4 columns that are sorted by group; one for each expert
    symmetric: bool = False  # whether every zero point of INT4 is 8

    @staticmethod
    def plain(values: Tensor) -> "Matrix":
        return Matrix("plain", values, None, None, values.dtype)

    @property
    def packed(self) -> bool:
        return self.format in ("int4", "nvfp4")

    @property
    def block(self) -> int:
        if self.format == "int4" and self.blocks is not None:
            return 8 * self.values.shape[-1] // self.blocks.shape[-1]
        return {"nvfp4": FP4_BLOCK, "mxfp4": MX_BLOCK}.get(self.format, FP8_BLOCK)

    def apply(self, change: Callable[[Tensor], Tensor]) -> "Matrix":
        scales, blocks, order = (
            None if part is None else change(part)
            for part in (self.scales, self.blocks, self.order)
        )
        return self._replace(values=change(self.values), scales=scales, blocks=blocks, order=order)


def to_fp8(x: Tensor) -> Tensor:
    """Saturates, as a GPU's conversion does."""
    return x.clamp(-FP8_MAX, FP8_MAX).to(FP8)


def quantize(weight: Tensor, *, blockwise: bool) -> Matrix:
    if not blockwise:
        scales = _best_scales(weight)
        return Matrix("fp8", to_fp8(weight / scales), scales[..., 0], None, weight.dtype, True)
    tiles = weight.float().unflatten(-1, (-1, FP8_BLOCK)).unflatten(-3, (-1, FP8_BLOCK))
    scales = tiles.abs().amax((-3, -1), keepdim=True).clamp(min=SMALLEST_PEAK) / FP8_MAX
    blocks = scales.expand(*tiles.shape[:-1], 1).reshape(*weight.shape[:-1], -1).contiguous()
    values = to_fp8(tiles / scales).view(weight.shape)
    return Matrix("block fp8", values, None, blocks, weight.dtype, True)


def _best_scales(weight: Tensor) -> Tensor:
    """FP8 has range to spare, so each output takes the scale at which its weights round best."""
    wide = weight.float()
    least = wide.abs().amax(-1, keepdim=True).clamp(min=SMALLEST_PEAK) / FP8_MAX
    tried = [least * 2 ** (n / _SCALES_TRIED) for n in range(_SCALES_TRIED)]
    errors = [
        wide.addcmul((wide / s).to(FP8).float(), -s).norm(dim=-1, keepdim=True) for s in tried
    ]
    return torch.cat(tried, -1).gather(-1, torch.cat(errors, -1).argmin(-1, keepdim=True))


def dequantize(matrix: Matrix) -> Tensor:
    """The weights in float32."""
    values, blocks = matrix.values, matrix.blocks
    if matrix.packed:
        return _unpack(matrix)
    if matrix.format == "mxfp4":
        assert blocks is not None
        codes, blocks = mxfp4_layout.restore(values, blocks)
        values = _fp4_values(codes)
    values = values.float()
    if blocks is not None:
        blocks = blocks.float().repeat_interleave(matrix.block, dim=-1)
        values = values * blocks[..., : values.shape[-1]]
    return values if matrix.scales is None else values * matrix.scales[..., None]


def _unpack(matrix: Matrix) -> Tensor:
    assert matrix.scales is not None and matrix.blocks is not None
    codes: Tensor = packed_layout.unpack_codes(matrix.values).unflatten(-1, (-1, matrix.block))
    if matrix.format == "int4":
        steps, zeros = packed_layout.int4_steps_and_zeros(matrix.blocks)
        values = codes.float().sub_(zeros[..., None])
    else:
        steps, values = packed_layout.nvfp4_steps(matrix.blocks), _fp4_values(codes)
    values = values.mul_((steps * matrix.scales[..., None])[..., None]).flatten(-2)
    if matrix.order is not None:
        columns = matrix.order.argsort()[..., None, -matrix.inputs :]  # padding sorts first
        return values.take_along_dim(columns, -1)
    return values[..., : matrix.inputs].contiguous()


def _fp4_values(codes: Tensor) -> Tensor:
    magnitudes = torch.tensor(_FP4_MAGNITUDES, device=codes.device)
    return torch.cat([magnitudes, -magnitudes])[codes.int()]


def multiply(x: GemmInput, matrix: Matrix, bias: Tensor | None) -> Tensor:
    if matrix.fp8_inputs and x.fp8 is None:
        assert x.plain is not None
        x = GemmInput(None, *quantize_rows(x.plain))
    if matrix.fp8_inputs:
        assert x.fp8 is not None and x.scales is not None
        wide = x.fp8.float() * x.scales
    else:
        assert x.plain is not None
        wide = x.plain.float()
    out = F.linear(wide, dequantize(matrix))
    return (out if bias is None else out + bias).to(matrix.dtype)
