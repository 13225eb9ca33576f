"""Unquantized weights, held in the model's dtype."""

from torch import Tensor

from aserve.core.quantization import Quantization
from aserve.kernels.gemm.reference import GemmInput, Matrix
from aserve.kernels.suite import Kernels
from aserve.layers.checkpoint import Checkpoint
from aserve.layers.formats.base import WeightFormat
from aserve.layers.module import Weight


class Plain(WeightFormat):
    name = "plain"

    def recognizes(self, checkpoint: Checkpoint, weight: Weight, declared: Quantization) -> bool:
        return True  # reading then names a tensor that is missing or is not of floats

    def read(self, checkpoint: Checkpoint, weight: Weight, declared: Quantization) -> Matrix:
        return Matrix.plain(checkpoint.read(weight))

    def prepare(self, kernels: Kernels, matrix: Matrix) -> Matrix:
        return matrix.apply(kernels.pack)

    def multiply(
        self, kernels: Kernels, x: GemmInput, matrix: Matrix, bias: Tensor | None
    ) -> Tensor:
        assert x.plain is not None
        return kernels.linear(x.plain, matrix.values, bias)
