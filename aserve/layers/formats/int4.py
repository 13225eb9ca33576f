"""INT4 weights from AWQ, GPTQ and compressed-tensors: (code - zero point) x step, by group.

| Tool               | Codes, eight a word            | Zero points, eight outputs a word     |
| AWQ                | [inputs, outputs / 8], woven   | [groups, outputs / 8], woven          |
| GPTQ               | [inputs / 8, outputs]          | [groups, outputs / 8]; less 1 in v1   |
| compressed-tensors | [outputs, inputs / 8]          | [outputs / 8, groups]; 8 if symmetric |
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from msgspec.structs import replace
from torch import Tensor

from aserve.core.errors import StartupError
from aserve.core.quantization import INT4_BLOCK, Packing, Quantization
from aserve.core.sharding import Shard
from aserve.kernels.gemm.packed_layout import PADDED_TO, arrange_int4, split_bytes
from aserve.kernels.gemm.reference import Matrix
from aserve.layers.checkpoint import Checkpoint
from aserve.layers.formats.base import WeightFormat, take_shard
from aserve.layers.module import Weight

_NAMES = "qweight", "scales", "qzeros", "g_idx"
_COMPRESSED_NAMES = "weight_packed", "weight_scale", "weight_zero_point", "weight_g_idx"
_ONES = 0x11111111


class Int4(WeightFormat):
    name = "int4"
    input_block = INT4_BLOCK  # other cuts work too, but then the inputs are gathered at every step
    bytes_per_weight = 1 / 2 + 4 / PADDED_TO

    def recognizes(self, checkpoint: Checkpoint, weight: Weight, declared: Quantization) -> bool:
        if declared.packing is None:
            return False
        codes = _names(weight, declared.packing)[0]
        return codes in checkpoint and checkpoint.stored_dtype(codes) == torch.int32

    def read(self, checkpoint: Checkpoint, weight: Weight, declared: Quantization) -> Matrix:
        packing, shard = declared.packing, weight.shard
        assert packing is not None
        codes_name, steps_name, zeros_name, groups_name = _names(weight, packing)
        *lines, inputs = shard.shape
        stored = checkpoint.peek(steps_name)
        steps = stored if packing == "compressed-tensors" else stored.transpose(0, -1)
        if list(steps.shape[:-1]) != lines:
            raise StartupError(
                f"The tensor {steps_name} has the shape {list(stored.shape)}, which does not scale "
                f"weights of {list(shard.shape)} as the checkpoint's quantization says it does."
            )
        groups = _read_groups(checkpoint, groups_name, inputs, steps.shape[-1], declared)
        by_group = replace(shard, shape=tuple(steps.shape))
        if shard.axis == len(lines):  # the ranks divide the inputs, and each keeps those groups
            groups = take_shard(groups, Shard((inputs,), 0, shard.spans))
            by_group = replace(by_group, spans=())
        steps = take_shard(steps, by_group).to(checkpoint.device)
        if zeros_name not in checkpoint and not declared.zero_points:
            zeros = torch.full_like(steps, 8, dtype=torch.uint8)
        elif checkpoint.stored_dtype(zeros_name) == torch.int8:  # older compressed-tensors
            zeros = checkpoint.read_as(zeros_name, by_group, torch.int8) + 8
        else:
            less = _ONES * (packing == "gptq")
            zeros = _read_codes(checkpoint, zeros_name, by_group, packing, -2, less)
        codes = _read_codes(checkpoint, codes_name, shard, packing, -2 if packing == "awq" else -1)
        values, scales, blocks, order = arrange_int4(codes, steps, zeros, groups)
        matrix = Matrix(self.name, values, scales, blocks, checkpoint.dtype, inputs=len(groups))
        return matrix._replace(order=order, symmetric=bool((zeros == 8).all()))

    def conform(self, matrices: Sequence[Matrix], *, stacked: bool) -> list[Matrix]:
        """Fused linears must sort their inputs alike. Experts need only equal padding."""
        block, symmetric = min(m.block for m in matrices), all(m.symmetric for m in matrices)
        matrices = [_with_block(m, block)._replace(symmetric=symmetric) for m in matrices]
        if all(matrix.order is None for matrix in matrices):
            return matrices
        width = max(8 * matrix.values.shape[-1] for matrix in matrices)
        alike = [_widened_to(matrix, width) for matrix in matrices]
        orders = torch.stack([matrix.order for matrix in alike if matrix.order is not None])
        return alike if stacked or (orders == orders[0]).all() else []


def _names(weight: Weight, packing: Packing) -> list[str]:
    return [
        *map(weight.companion, _COMPRESSED_NAMES if packing == "compressed-tensors" else _NAMES)
    ]


def _read_groups(
    checkpoint: Checkpoint, name: str, inputs: int, count: int, declared: Quantization
) -> Tensor:
    """The group of each of the weight's inputs, on the host."""
    if name in checkpoint:
        groups = checkpoint.peek(name).long()
        if groups.shape != (inputs,) or groups.min() < 0 or groups.max() >= count:
            raise StartupError(
                f"{name} does not give each of {inputs} inputs one of {count} groups."
            )
        return groups
    for size in *declared.group_sizes, inputs:
        if -(-inputs // size) == count and (count == 1 or not declared.activation_order):
            return torch.arange(inputs) // size
    if declared.activation_order:
        raise StartupError(f"config.json declares an activation order, but {name} is missing.")
    raise StartupError(
        f"{name.rpartition('.')[0]} has {count} groups for {inputs} inputs, which is not the "
        "group size in config.json. Check that the two belong together."
    )


def _read_codes(
    checkpoint: Checkpoint, name: str, shard: Shard, packing: Packing, axis: int, less: int = 0
) -> Tensor:
    """A byte for each code of the shard. Its words run along `axis`, and were stored `less`."""
    axis, transposed = axis % len(shard.shape), packing != "compressed-tensors"
    spans = shard.spans if shard.axis == axis and shard.spans else (range(shard.shape[axis]),)
    covers = tuple(range(span.start // 8, -(-span.stop // 8)) for span in spans)
    shape = (*shard.shape[:axis], -(-shard.shape[axis] // 8), *shard.shape[axis + 1 :])
    stored = replace(shard, shape=shape, spans=covers if shard.axis == axis else shard.spans)
    if transposed:
        stored = Shard(shape[::-1], 1 - shard.axis, stored.spans)
    # GPTQModel subtracts from whole words, so a zero point of 0 has borrowed from its neighbour.
    words = checkpoint.read_as(name, stored, torch.int32) + less
    words = (words.T if transposed else words).movedim(axis, -1).flatten(0, -2).contiguous()
    codes = split_bytes(words.flatten().view(torch.uint8)).view(len(words), -1, 8)
    if packing == "awq":  # even outputs come before odd ones
        codes = codes.unflatten(-1, (2, 4)).mT
    parts = codes.flatten(1).split([8 * len(cover) for cover in covers], 1)
    kept = [p.narrow(1, s.start % 8, len(s)) for p, s in zip(parts, spans, strict=True)]
    others = shard.held[:axis] + shard.held[axis + 1 :]
    return torch.cat(kept, 1).view(*others, -1).movedim(-1, axis)


def _with_block(matrix: Matrix, block: int) -> Matrix:
    assert matrix.blocks is not None
    if matrix.block == block:
        return matrix
    return matrix._replace(blocks=matrix.blocks.repeat_interleave(matrix.block // block, -1))


def _widened_to(matrix: Matrix, width: int) -> Matrix:
    """With so many columns, and with an order even if its inputs needed no sorting."""
    values, blocks, order = matrix.values, matrix.blocks, matrix.order
    assert blocks is not None
    if order is None:
        order = torch.arange(matrix.inputs, dtype=torch.int32, device=values.device)
    return matrix._replace(
        values=F.pad(values, (0, width // 8 - values.shape[-1])),
        blocks=F.pad(blocks, (0, width // matrix.block - blocks.shape[-1])),
        order=F.pad(order, (0, width - len(order)), value=-1),
    )
