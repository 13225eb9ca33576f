"""Weights may be in FP8. Activations are not quantized."""

import torch
from torch import Tensor

from aserve.kernels.gemm.reference import Matrix, dequantize


def multiply_by_group(x: Tensor, matrix: Matrix) -> Tensor:
    """`x` is [tokens, groups, inputs], and the groups' weights lie one above the other."""
    weights = matrix.values if matrix.format == "plain" else dequantize(matrix).to(x.dtype)
    return torch.einsum("tgi,goi->tgo", x, weights.unflatten(0, (x.shape[1], -1))).flatten(1)
