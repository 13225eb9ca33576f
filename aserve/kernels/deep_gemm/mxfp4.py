"""Stacks of MXFP4 experts, converted at load to the forms that DeepGEMM reads.

Both conversions take one expert at a time, since a whole stack in wider numbers may not fit.
"""

import torch
from torch import Tensor

from aserve.core.quantization import FP8_BLOCK
from aserve.kernels.gemm import mxfp4_layout
from aserve.kernels.gemm.reference import FP8, Matrix, dequantize
from aserve.kernels.norm.reference import FP8_MAX

_LEAST_SCALE = 2.0**-126


def widen(stack: Matrix) -> Matrix:
    """To block FP8. Its scales are powers of two, so a weight changes only if its block's exponent
    lies more than 14 below the largest in its tile."""
    experts, outputs, words = stack.values.shape
    values = stack.values.new_empty(experts, outputs, 8 * words, dtype=FP8)
    tiles = []
    for index in range(experts):
        wide = dequantize(stack.apply(lambda part, index=index: part[index]))  # type: ignore[misc]
        wide = wide.unflatten(1, (-1, FP8_BLOCK)).unflatten(0, (-1, FP8_BLOCK))
        peaks = wide.abs().amax((1, 3), keepdim=True)
        scales = (peaks / FP8_MAX).clamp(min=_LEAST_SCALE).log2().ceil().exp2()
        values[index] = (wide / scales).view(outputs, -1).to(FP8)
        tiles.append(scales[:, 0, :, 0])
    return Matrix("block fp8", values, None, None, stack.dtype, True, torch.stack(tiles))


def as_stored(stack: Matrix) -> tuple[Tensor, Tensor]:
    """Two codes a byte with the even input in the low bits, and each block's scale in float32."""
    assert stack.scales is not None and stack.blocks is not None
    pairs, scales = [], []
    for words, largest, blocks in zip(stack.values, stack.scales, stack.blocks, strict=True):
        codes, factors = mxfp4_layout.restore(words, blocks)
        pairs.append((codes[:, ::2] | codes[:, 1::2] << 4).to(torch.uint8))
        scales.append((factors * largest[:, None]).clamp(min=_LEAST_SCALE))
    return torch.stack(pairs).view(torch.int8), torch.stack(scales)
