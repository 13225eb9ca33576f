"""What a weight format must do, and the sharding of scales that the quantized ones share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from aserve.core.errors import StartupError
from aserve.core.quantization import FormatName, Quantization
from aserve.core.sharding import Shard
from aserve.kernels.gemm.reference import GemmInput, Matrix
from aserve.kernels.suite import Kernels
from aserve.layers.checkpoint import Checkpoint
from aserve.layers.module import Weight


class WeightFormat(ABC):
    name: FormatName
    input_block = 1  # inputs that share a scale: tensor parallelism must not cut between them
    bytes_per_weight: float  # with its scales, for `aserve plan`

    def can_hold(self, weight: Weight) -> bool:
        return True

    @abstractmethod
    def recognizes(self, checkpoint: Checkpoint, weight: Weight, declared: Quantization) -> bool:
        """Whether the checkpoint stores this weight in this format."""

    @abstractmethod
    def read(self, checkpoint: Checkpoint, weight: Weight, declared: Quantization) -> Matrix:
        """This rank's shard of the weight, with the matching shard of its scales."""

    def conform(self, matrices: Sequence[Matrix], *, stacked: bool) -> list[Matrix]:
        """These matrices in a form in which they can be fused or stacked, or none."""
        return list(matrices)

    def prepare(self, kernels: Kernels, matrix: Matrix) -> Matrix:
        """Rearrange a dense linear's matrix once, for `multiply`."""
        return matrix

    def multiply(
        self, kernels: Kernels, x: GemmInput, matrix: Matrix, bias: Tensor | None
    ) -> Tensor:
        return kernels.multiply(x, matrix, bias)


def scale_name(checkpoint: Checkpoint, weight: Weight) -> str:
    """In spite of its name, DeepSeek V3's `weight_scale_inv` is a factor like the others."""
    suffixes = "weight_scale_inv", "scale_inv", "scale", "weight_scale"
    names = [weight.companion(suffix) for suffix in suffixes]
    return next((name for name in names if name in checkpoint), names[-1])


def read_output_scales(checkpoint: Checkpoint, name: str, shard: Shard) -> Tensor:
    """A scale for each output, even if the tensor has one: fused linears each keep their own.

    A stack may also have one for each expert, or one for its gates and one for its ups.
    """
    stored, (*experts, outputs, _) = checkpoint.peek(name), shard.shape
    scales = stored.flatten().expand(*experts, 1) if stored.numel() == 1 else stored
    if list(scales.shape[: len(experts)]) == experts:
        scales = scales.reshape(*experts, -1)
    counts = (1, 2, outputs) if experts and outputs % 2 == 0 else (1, outputs)
    if list(scales.shape[:-1]) != experts or scales.shape[-1] not in counts:
        raise StartupError(
            f"The tensor {name} has the shape {list(stored.shape)}, which does not scale "
            f"weights of {list(shard.shape)} as the checkpoint's quantization says it does."
        )
    by_output = scales.repeat_interleave(outputs // scales.shape[-1], dim=-1)
    if shard.axis == len(shard.shape) - 1:  # the ranks divide the inputs, so each has all outputs
        shard = Shard(shard.shape, stack=shard.stack)
    return take_shard(by_output, shard).to(checkpoint.device)


def shard_of_blocks(weight: Weight, block: int) -> Shard:
    """The weight's shard, in a tensor that has one column for each `block` of its inputs."""
    shard = weight.shard
    shape, spans = (*shard.shape[:-1], -(-shard.shape[-1] // block)), shard.spans
    if shard.axis == len(shape) - 1:
        if any(span.start % block for span in spans):
            raise StartupError(
                f"The inputs of {weight.name} are quantized in blocks of {block}, and this tp "
                "would cut one. Use a lower tp, with more pp."
            )
        spans = tuple(range(span.start // block, -(-span.stop // block)) for span in spans)
    return Shard(shape, shard.axis, spans, shard.stack)


def take_shard(whole: Tensor, shard: Shard) -> Tensor:
    if shard.stack is not None:
        whole = whole[shard.stack.start : shard.stack.stop]
    parts = [whole.narrow(shard.axis, span.start, len(span)) for span in shard.spans]
    return torch.cat(parts or [whole], shard.axis)
