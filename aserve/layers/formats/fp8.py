"""FP8 (E4M3) weights, with a scale for each output or for each block of 128 x 128."""

import torch

from aserve.core.errors import StartupError
from aserve.core.quantization import FP8_BLOCK, Quantization
from aserve.core.sharding import Shard
from aserve.kernels.gemm.reference import FP8, Matrix
from aserve.layers.checkpoint import Checkpoint
from aserve.layers.formats.base import (
    WeightFormat,
    read_output_scales,
    scale_name,
    shard_of_blocks,
    take_shard,
)
from aserve.layers.module import Weight


class Fp8(WeightFormat):
    name = "fp8"
    bytes_per_weight = 1.0

    def recognizes(self, checkpoint: Checkpoint, weight: Weight, declared: Quantization) -> bool:
        return scale_name(checkpoint, weight) in checkpoint

    def read(self, checkpoint: Checkpoint, weight: Weight, *, fp8_inputs: bool) -> Matrix:
        name, shard = scale_name(checkpoint, weight), weight.shard
        if shard.stack is None:
            scales = read_output_scales(checkpoint, name, shard)
        elif checkpoint.peek(name).shape == (shape := (*shard.shape[:2], 1)):
            outputs = Shard(shape, 1, shard.spans if shard.axis == 1 else (), shard.stack)
            scales = checkpoint.read_as(name, outputs, torch.float32).squeeze(2)
        else:
            raise StartupError(
                f"The stacked experts of {weight.stem} are quantized in a form that is not "
                "supported there. Only FP8 with a scale for each output is."
            )
        values = checkpoint.read_as(weight.name, shard, FP8)
        return Matrix(self.name, values, scales, None, checkpoint.dtype, fp8_inputs)


class BlockFp8(WeightFormat):
    name = "block fp8"
    input_block = FP8_BLOCK
    bytes_per_weight = 1 + 4 / FP8_BLOCK

    def recognizes(self, checkpoint: Checkpoint, weight: Weight, declared: Quantization) -> bool:
        # Scales by output have the same name, and one checkpoint may hold both kinds.
        name = scale_name(checkpoint, weight)
        if self.name not in declared.formats or name not in checkpoint:
            return False
        scales = checkpoint.peek(name)
        return scales.ndim > 1 and [len(scales), scales[0].numel()] == _block_counts(weight)

    def read(self, checkpoint: Checkpoint, weight: Weight, *, fp8_inputs: bool) -> Matrix:
        scales = checkpoint.peek(scale_name(checkpoint, weight)).view(_block_counts(weight))
        # Repeated for each output, the scales let outputs be sharded and fused at any boundary.
        by_output = scales.repeat_interleave(FP8_BLOCK, dim=0)[: weight.shard.shape[0]]
        blocks = take_shard(by_output, shard_of_blocks(weight, FP8_BLOCK)).to(checkpoint.device)
        values = checkpoint.read_as(weight.name, weight.shard, FP8)
        return Matrix(self.name, values, None, blocks, checkpoint.dtype, fp8_inputs)


def _block_counts(weight: Weight) -> list[int]:
    return [-(-size // FP8_BLOCK) for size in weight.shard.shape]
