"""What modules load with: the checkpoint, the kernels and the stage's tensor-parallel group."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import Parameter

from aserve.comm.tensor_group import TensorGroup
from aserve.core.quantization import FP8_BLOCK, Quantization
from aserve.kernels.gemm.reference import Matrix, dequantize, quantize
from aserve.kernels.suite import Kernels
from aserve.layers.checkpoint import Checkpoint
from aserve.layers.formats import FORMATS
from aserve.layers.module import Weight


@dataclass(frozen=True, slots=True)
class Loader:
    checkpoint: Checkpoint
    kernels: Kernels
    group: TensorGroup
    declared: Quantization | None  # by the checkpoint
    to_fp8: bool  # the option `quantization="fp8"`
    bytes_by_format: Counter[str] = field(default_factory=Counter)  # of the finished matrices

    def read_matrix(self, weight: Weight) -> Matrix:
        """A weight in the format in which it is stored."""
        checkpoint, declared = self.checkpoint, self.declared
        if declared is None:
            return Matrix.plain(checkpoint.read(weight))
        stored = next(f for f in FORMATS.values() if f.recognizes(checkpoint, weight, declared))
        return stored.read(checkpoint, weight, declared)

    def read_fused(self, weights: Sequence[Weight]) -> Matrix:
        """Linears of the same input, as one matrix. On a GPU its values may arrive later."""
        if self.declared is None:  # read straight into place, with no second copy on the device
            read = self.checkpoint.read if self.to_fp8 else self.checkpoint.read_ahead
            return Matrix.plain(read(*weights))
        return join([self.read_matrix(weight) for weight in weights], torch.cat)

    def read_dequantized(self, weight: Weight) -> Tensor:
        """For a weight that no quantized kernel takes, such as the LM head's."""
        matrix = self.read_matrix(weight)
        return matrix.values if matrix.format == "plain" else dequantize(matrix).to(matrix.dtype)

    def finish(self, matrix: Matrix) -> Matrix:
        """Quantize a linear or a stack of experts if the options say so, and count its bytes."""
        tiled = self.kernels.needs_tile_scales
        if self.to_fp8 and matrix.format == "plain":
            if matrix.values.ndim == 2:
                matrix = quantize(matrix.values, blockwise=False)
            else:  # one expert at a time, since all of them in float32 may not fit
                experts = [quantize(each, blockwise=tiled) for each in matrix.values]
                matrix = join(experts, torch.stack)
        tensors = matrix.values, matrix.scales, matrix.blocks, matrix.order
        self.bytes_by_format[matrix.format] += sum(t.nbytes for t in tensors if t is not None)
        matrix = matrix.apply(lambda part: Parameter(part.contiguous(), requires_grad=False))
        return matrix._replace(tiles=_tile_scales(matrix)) if tiled else matrix


def join(matrices: Sequence[Matrix], how: Callable[[list[Tensor]], Tensor]) -> Matrix:
    """Concatenate or stack matrices. If no one format can hold them, the result is unquantized."""
    stacked, alike = how is torch.stack, []
    if len({matrix.format for matrix in matrices}) == 1:
        alike = FORMATS[matrices[0].format].conform(matrices, stacked=stacked)
    if not alike:
        return Matrix.plain(how([dequantize(matrix).to(matrix.dtype) for matrix in matrices]))
    scales = [matrix.scales for matrix in alike if matrix.scales is not None]
    blocks = [matrix.blocks for matrix in alike if matrix.blocks is not None]
    orders = [matrix.order for matrix in alike if matrix.order is not None]
    return alike[0]._replace(
        values=how([matrix.values for matrix in alike]),
        scales=how(scales) if scales else None,
        blocks=how(blocks) if blocks else None,
        order=how(orders) if orders and stacked else alike[0].order,
    )


def _tile_scales(matrix: Matrix) -> Tensor | None:
    """DeepGEMM's scale for each 128 x 128 tile, unless sharding or fusing has shifted the tiles."""
    outputs, inputs = matrix.values.shape[-2:]
    if matrix.format != "block fp8" or matrix.blocks is None or inputs % FP8_BLOCK or outputs % 16:
        return None
    tiles = matrix.blocks[..., ::FP8_BLOCK, :].contiguous()
    by_output = tiles.repeat_interleave(FP8_BLOCK, dim=-2)[..., :outputs, :]
    return tiles if torch.equal(by_output, matrix.blocks) else None
