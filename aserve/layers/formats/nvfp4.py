"""NVFP4 weights: two FP4 codes a byte, an FP8 scale for each 16 inputs, and a global one."""

import torch

from aserve.core.quantization import FP4_BLOCK, Quantization
from aserve.kernels.gemm.packed_layout import arrange_nvfp4, split_bytes
from aserve.kernels.gemm.reference import FP8, Matrix
from aserve.layers.checkpoint import Checkpoint
from aserve.layers.formats.base import WeightFormat, read_output_scales, shard_of_blocks
from aserve.layers.module import Weight


class Nvfp4(WeightFormat):
    name = "nvfp4"
    input_block = FP4_BLOCK
    bytes_per_weight = 1 / 2 + 1 / FP4_BLOCK

    def recognizes(self, checkpoint: Checkpoint, weight: Weight, declared: Quantization) -> bool:
        marks = "weight_packed", "weight_scale_2"  # compressed-tensors', and ModelOpt's
        return any(weight.companion(mark) in checkpoint for mark in marks)

    def read(self, checkpoint: Checkpoint, weight: Weight, declared: Quantization) -> Matrix:
        shard, companion = weight.shard, weight.companion
        if (codes := companion("weight_packed")) in checkpoint:
            # compressed-tensors stores the inverse of ModelOpt's global scale.
            scales = 1 / read_output_scales(checkpoint, companion("weight_global_scale"), shard)
        else:
            codes = weight.name
            scales = read_output_scales(checkpoint, companion("weight_scale_2"), shard)
        by_block = shard_of_blocks(weight, FP4_BLOCK)
        blocks = checkpoint.read_as(companion("weight_scale"), by_block, FP8)
        pairs = checkpoint.read_as(codes, shard_of_blocks(weight, 2), torch.uint8)
        arranged = arrange_nvfp4(split_bytes(pairs), blocks, scales)
        return Matrix(self.name, *arranged, checkpoint.dtype, inputs=shard.held[-1])
