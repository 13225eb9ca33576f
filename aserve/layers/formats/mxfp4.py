"""MXFP4 experts: two FP4 codes a byte, and an exponent for each 32.

gpt-oss stacks its experts in `*_blocks` and `*_scales`. DeepSeek V4 stores each one as a linear.
"""

import torch
from msgspec.structs import replace

from aserve.core.errors import StartupError
from aserve.core.quantization import MX_BLOCK, Quantization
from aserve.kernels.gemm.mxfp4_layout import arrange
from aserve.kernels.gemm.reference import Matrix
from aserve.layers.checkpoint import RAW_BYTES, Checkpoint
from aserve.layers.formats.base import WeightFormat, scale_name, shard_of_blocks
from aserve.layers.module import Weight


class Mxfp4(WeightFormat):
    name = "mxfp4"
    input_block = MX_BLOCK
    bytes_per_weight = 1 / 2 + 1 / MX_BLOCK

    def can_hold(self, weight: Weight) -> bool:
        return weight.routed  # only the grouped GEMM reads it

    def recognizes(self, checkpoint: Checkpoint, weight: Weight, declared: Quantization) -> bool:
        if not self.can_hold(weight):
            return False
        return f"{weight.name}_blocks" in checkpoint or all(
            name in checkpoint and checkpoint.stored_dtype(name) in RAW_BYTES
            for name in (scale_name(checkpoint, weight), weight.name)
        )

    def read(self, checkpoint: Checkpoint, weight: Weight, declared: Quantization) -> Matrix:
        name, inputs = weight.name, weight.shard.shape[-1]
        if inputs % MX_BLOCK:
            raise StartupError(f"{name} has {inputs} inputs, which are not blocks of {MX_BLOCK}.")
        blocks = shard_of_blocks(weight, MX_BLOCK)
        if f"{name}_blocks" in checkpoint:
            pairs = replace(blocks, shape=(*blocks.shape, MX_BLOCK // 2))
            codes = checkpoint.read_as(f"{name}_blocks", pairs, torch.uint8)
            exponents = checkpoint.read_as(f"{name}_scales", blocks, torch.uint8)
        else:
            codes = checkpoint.read_as(name, shard_of_blocks(weight, 2), torch.uint8)
            codes = codes.unflatten(-1, (-1, MX_BLOCK // 2))
            exponents = checkpoint.read_as(scale_name(checkpoint, weight), blocks, torch.uint8)
        return Matrix(self.name, *arrange(codes, exponents), checkpoint.dtype)
