"""MXFP4 experts, as gpt-oss stores them: two FP4 codes a byte, and an exponent for each 32."""

import torch

from aserve.core.errors import StartupError
from aserve.core.quantization import MX_BLOCK, Quantization
from aserve.core.sharding import Shard
from aserve.kernels.gemm.mxfp4_layout import arrange
from aserve.kernels.gemm.reference import Matrix
from aserve.layers.checkpoint import Checkpoint
from aserve.layers.formats.base import WeightFormat
from aserve.layers.module import Weight


class Mxfp4(WeightFormat):
    name = "mxfp4"
    input_block = MX_BLOCK
    bytes_per_weight = 1 / 2 + 1 / MX_BLOCK

    def can_hold(self, weight: Weight) -> bool:
        return weight.shard.stack is not None

    def recognizes(self, checkpoint: Checkpoint, weight: Weight, declared: Quantization) -> bool:
        return self.can_hold(weight) and f"{weight.name}_blocks" in checkpoint

    def read(self, checkpoint: Checkpoint, weight: Weight, *, fp8_inputs: bool) -> Matrix:
        name, shard = weight.name, weight.shard
        experts, outputs, inputs = shard.shape
        if inputs % MX_BLOCK:
            raise StartupError(f"{name} has {inputs} inputs, which are not blocks of {MX_BLOCK}.")
        shape, spans = (experts, outputs, inputs // MX_BLOCK), shard.spans
        if shard.axis == 2:
            spans = tuple(range(span.start // MX_BLOCK, span.stop // MX_BLOCK) for span in spans)
        codes, exponents = (
            checkpoint.read_as(name + end, Shard(size, shard.axis, spans, shard.stack), torch.uint8)
            for end, size in (("_blocks", (*shape, MX_BLOCK // 2)), ("_scales", shape))
        )
        return Matrix(self.name, *arrange(codes, exponents), checkpoint.dtype)
