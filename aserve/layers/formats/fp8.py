"""FP8 (E4M3) weights, with a scale for each output or for each block of 128 x 128."""

from aserve.core.quantization import FP8_BLOCK, Quantization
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

    def read(self, checkpoint: Checkpoint, weight: Weight, declared: Quantization) -> Matrix:
        scales = read_output_scales(checkpoint, scale_name(checkpoint, weight), weight.shard)
        values = checkpoint.read_as(weight.name, weight.shard, FP8)
        return Matrix(self.name, values, scales, None, checkpoint.dtype, declared.fp8_inputs)


class BlockFp8(WeightFormat):
    name = "block fp8"
    input_block = FP8_BLOCK
    bytes_per_weight = 1 + 4 / FP8_BLOCK

    def recognizes(self, checkpoint: Checkpoint, weight: Weight, declared: Quantization) -> bool:
        # Scales by output have the same name, and one checkpoint may hold both kinds.
        name = scale_name(checkpoint, weight)
        if self.name not in declared.formats or name not in checkpoint:
            return False
        # ModelOpt follows each of the two axes with one of size 1.
        *leading, last = counts = _block_counts(weight)
        return list(checkpoint.peek(name).shape) in (counts, [*leading, 1, last, 1])

    def read(self, checkpoint: Checkpoint, weight: Weight, declared: Quantization) -> Matrix:
        scales = checkpoint.peek(scale_name(checkpoint, weight)).view(_block_counts(weight))
        # Repeated for each output, the scales let outputs be sharded and fused at any boundary.
        by_output = scales.repeat_interleave(FP8_BLOCK, dim=-2)[..., : weight.shard.shape[-2], :]
        blocks = take_shard(by_output, shard_of_blocks(weight, FP8_BLOCK)).to(checkpoint.device)
        values = checkpoint.read_as(weight.name, weight.shard, FP8)
        return Matrix(self.name, values, None, blocks, checkpoint.dtype, declared.fp8_inputs)


def _block_counts(weight: Weight) -> list[int]:
    *experts, outputs, inputs = weight.shard.shape
    return [*experts, -(-outputs // FP8_BLOCK), -(-inputs // FP8_BLOCK)]
