"""A linear's weights, in the form that the checkpoint has them or that the options ask for."""

from collections import Counter
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import Parameter

from aserve.core.errors import StartupError
from aserve.core.quantization import FP4_BLOCK, FP8_BLOCK, Quantization
from aserve.core.sharding import Shard
from aserve.kernels.gemm.reference import FP8, Matrix, quantize, widen
from aserve.layers.weights import Weights


class Matrices:
    def __init__(
        self, weights: Weights, stored: Quantization | None, *, to_fp8: bool, tiled: bool
    ) -> None:
        self.forms: Counter[str] = Counter()  # the bytes kept in each
        self._weights = weights
        self._stored = stored
        self._to_fp8 = to_fp8
        self._tiled = tiled

    def fused(self, *names: str) -> Matrix:
        """Linears of the same input, as one."""
        if self._stored is None:  # straight into place
            return self.keep(self.plain(self._weights.read(*(f"{n}.weight" for n in names))))
        return self.keep(join([self.read(name) for name in names], torch.cat))

    def wide(self, name: str) -> Tensor:
        """For a weight that no quantized kernel reads."""
        matrix = self.read(name)
        return matrix.values if matrix.form == "plain" else widen(matrix).to(matrix.dtype)

    def plain(self, values: Tensor) -> Matrix:
        return Matrix(values, None, None, self._weights.dtype)

    def keep(self, matrix: Matrix) -> Matrix:
        """The last step for every matrix that a layer multiplies with."""
        if self._to_fp8 and matrix.form == "plain":
            if matrix.values.ndim == 2:
                matrix = quantize(matrix.values, blockwise=False)
            else:  # one at a time, for all of them in float32 may not fit
                experts = [quantize(each, blockwise=self._tiled) for each in matrix.values]
                matrix = join(experts, torch.stack)
        self.forms[matrix.form] += sum(part.nbytes for part in matrix[:3] if part is not None)
        matrix = matrix.apply(lambda part: Parameter(part.contiguous(), requires_grad=False))
        return matrix._replace(tiles=_tiles(matrix)) if self._tiled else matrix

    def read(self, name: str, cut: Shard | None = None) -> Matrix:
        """As it is stored. Its scales are cut as it is."""
        weights, stored = self._weights, self._stored
        cut = cut or weights.cuts[f"{name}.weight"]
        if stored is not None:
            # compressed-tensors stores the inverse of ModelOpt's second scale.
            if f"{name}.weight_packed" in weights:
                divisor = self._scales(f"{name}.weight_global_scale", cut)
                return self._fp4(name, "weight_packed", cut, 1 / divisor)
            if f"{name}.weight_scale_2" in weights:
                return self._fp4(name, "weight", cut, self._scales(f"{name}.weight_scale_2", cut))
            # In spite of its name, `weight_scale_inv` is a factor too.
            for scale in f"{name}.weight_scale_inv", f"{name}.weight_scale":
                if scale in weights:
                    return self._fp8(name, scale, cut, stored)
        return self.plain(weights.read_part(f"{name}.weight", cut, weights.dtype))

    def read_stack(self, name: str) -> Matrix:
        """Experts that are stored as one tensor."""
        weights, stored, scale = self._weights, self._stored, f"{name}.weight_scale"
        if stored is None or scale not in weights:
            return self.plain(weights.read(f"{name}.weight"))
        cut = weights.cuts[f"{name}.weight"]
        if weights.peek(scale).shape != (shape := (*cut.shape[:2], 1)):
            raise StartupError(
                f"The stacked experts of {name} are in {stored.name}. Only FP8 with a scale for "
                "each output is supported there."
            )
        outputs = Shard(shape, 1, cut.spans if cut.axis == 1 else (), cut.stack)
        scales = weights.read_part(scale, outputs, torch.float32).squeeze(2)
        values = weights.read_part(f"{name}.weight", cut, FP8)
        return Matrix(values, scales, None, weights.dtype, stored.fp8_inputs)

    def _fp4(self, name: str, codes: str, cut: Shard, scales: Tensor) -> Matrix:
        read = self._weights.read_part
        blocks = read(f"{name}.weight_scale", _coarser(name, cut, FP4_BLOCK), FP8)
        values = read(f"{name}.{codes}", _coarser(name, cut, 2), torch.uint8)
        return Matrix(values, scales, blocks, self._weights.dtype)

    def _fp8(self, name: str, scale: str, cut: Shard, stored: Quantization) -> Matrix:
        weights = self._weights
        values = weights.read_part(f"{name}.weight", cut, FP8)
        shape = [-(-size // FP8_BLOCK) for size in cut.shape]
        steps = weights.peek(scale)
        if stored.grain != FP8_BLOCK or steps.ndim < 2 or [len(steps), steps[0].numel()] != shape:
            return Matrix(values, self._scales(scale, cut), None, weights.dtype, stored.fp8_inputs)
        # With a line of scales for each output, outputs can be cut and fused anywhere.
        lines = steps.view(shape).repeat_interleave(FP8_BLOCK, dim=0)[: cut.shape[0]]
        blocks = _held(lines, _coarser(name, cut, FP8_BLOCK)).to(weights.device)
        return Matrix(values, None, blocks, weights.dtype, stored.fp8_inputs)

    def _scales(self, name: str, cut: Shard) -> Tensor:
        """One for each output, so that fused linears each keep their own."""
        scales = self._weights.peek(name)
        if scales.numel() not in (1, cut.shape[0]):
            raise StartupError(
                f"The tensor {name} has the shape {list(scales.shape)}, which does not scale "
                f"weights of {list(cut.shape)} as the checkpoint's quantization says it does."
            )
        scales = scales.flatten().expand(cut.shape[0])
        return (scales if cut.axis else _held(scales, cut)).to(self._weights.device)


def join(matrices: Sequence[Matrix], how: Callable[[list[Tensor]], Tensor]) -> Matrix:
    """Matrices that are not all of one form are widened."""
    first = matrices[0]
    if any(matrix.form != first.form for matrix in matrices):
        return Matrix(how([widen(m).to(m.dtype) for m in matrices]), None, None, first.dtype)
    scales = [m.scales for m in matrices if m.scales is not None]
    blocks = [m.blocks for m in matrices if m.blocks is not None]
    return first._replace(
        values=how([m.values for m in matrices]),
        scales=how(scales) if scales else None,
        blocks=how(blocks) if blocks else None,
    )


def _tiles(matrix: Matrix) -> Tensor | None:
    """None where cutting or fusing has shifted the blocks."""
    outputs, inputs = matrix.values.shape[-2:]
    if matrix.form != "block fp8" or matrix.blocks is None or inputs % FP8_BLOCK or outputs % 16:
        return None
    tiles = matrix.blocks[..., ::FP8_BLOCK, :].contiguous()
    lines = tiles.repeat_interleave(FP8_BLOCK, dim=-2)[..., :outputs, :]
    return tiles if torch.equal(lines, matrix.blocks) else None


def _coarser(name: str, cut: Shard, block: int) -> Shard:
    """The same part of a tensor that has one column for each block of inputs."""
    shape, spans = (cut.shape[0], -(-cut.shape[1] // block)), cut.spans
    if cut.axis:
        if any(span.start % block for span in spans):
            raise StartupError(
                f"The inputs of {name} are quantized in blocks of {block}, and this tp would "
                "cut one. Use a lower tp, with more pp."
            )
        spans = tuple(range(span.start // block, -(-span.stop // block)) for span in spans)
    return Shard(shape, cut.axis, spans)


def _held(whole: Tensor, cut: Shard) -> Tensor:
    parts = [whole.narrow(cut.axis, span.start, len(span)) for span in cut.spans]
    return torch.cat(parts or [whole], cut.axis)
