"""BF16 GEMMs of a few tokens on a CPU, which take as long as reading the weights."""

from collections.abc import Callable

import torch
from torch import Tensor

from aserve.kernels.cpu.launch import BF16, kernel, own_share
from aserve.kernels.cpu.vectors import (
    LANES,
    load,
    load_pairs,
    prefetch,
    read,
    splat,
    store,
    total,
)
from aserve.kernels.gemm.cpu import pack, packed_linear

Linear = Callable[[Tensor, Tensor, Tensor | None], Tensor]
_AHEAD = 512  # weights; the CPU's own prefetcher stops at the end of each page of memory
_FEW_PACKED = 3  # tokens, beyond which oneDNN is faster
# oneDNN packs weights as [strips of outputs, pairs of inputs, the strip's outputs, 2].
_WIDE, _NARROW = 64, 32  # a strip's outputs with AVX-512, and with AMX
_DEPTH = 32  # it pads the inputs to a multiple of this


@kernel(BF16, BF16, BF16, int, int, int)
def _multiply_rows(arguments):
    """Four rows at a time share each load of the activations."""
    x, weight, out, tokens, outputs, inputs = arguments[0]
    quarter = outputs // 4
    far = quarter * inputs
    for row in own_share(quarter + outputs % 4):  # with a remainder, the quarters overlap
        for token in range(tokens):
            a = b = c = d = splat(0)
            for column in range(0, inputs, LANES):
                at, part = row * inputs + column, load(x, token * inputs + column)
                for each in range(4):
                    prefetch(weight, at + each * far + _AHEAD)
                a += load(weight, at) * part
                b += load(weight, at + far) * part
                c += load(weight, at + 2 * far) * part
                d += load(weight, at + 3 * far) * part
            for each, sums in enumerate((a, b, c, d)):
                store(out, token * outputs + row + each * quarter, total(sums))


@kernel(BF16, BF16, BF16, int, int, int)
def _multiply_wide_strips(arguments):
    x, weight, out, tokens, strips, inputs = arguments[0]
    padded = -(-inputs // _DEPTH) * _DEPTH
    for strip in own_share(strips):
        for token in range(tokens):
            a = b = c = d = splat(0)
            for column in range(0, inputs, 2):
                at, first = (strip * padded + column) * _WIDE, token * inputs + column
                pair = splat(read(x, first)), splat(read(x, first + 1))
                for each in range(4):
                    prefetch(weight, at + 2 * LANES * each + _AHEAD)
                a += load_pairs(weight, at, *pair)
                b += load_pairs(weight, at + 2 * LANES, *pair)
                c += load_pairs(weight, at + 4 * LANES, *pair)
                d += load_pairs(weight, at + 6 * LANES, *pair)
            for each, sums in enumerate((a, b, c, d)):
                store(out, (token * strips + strip) * _WIDE + each * LANES, sums)


@kernel(BF16, BF16, BF16, int, int, int)
def _multiply_narrow_strips(arguments):
    """It reads a strip's four quarters in turns, which keeps more loads from memory in flight."""
    x, weight, out, tokens, strips, inputs = arguments[0]
    padded, quarter = -(-inputs // _DEPTH) * _DEPTH, inputs // 4
    for strip in own_share(strips):
        for token in range(tokens):
            a = b = c = d = splat(0)
            for step in range(0, quarter, 2):
                for each in range(4):
                    column = each * quarter + step
                    at, first = (strip * padded + column) * _NARROW, token * inputs + column
                    pair = splat(read(x, first)), splat(read(x, first + 1))
                    prefetch(weight, at + 2 * _AHEAD)
                    prefetch(weight, at + 2 * _AHEAD + 2 * LANES)
                    # Two sums for each output alternate, so that no addition waits for the last.
                    a, c = c + load_pairs(weight, at, *pair), a
                    b, d = d + load_pairs(weight, at + 2 * LANES, *pair), b
            store(out, (token * strips + strip) * _NARROW, a + c)
            store(out, (token * strips + strip) * _NARROW + LANES, b + d)


def few_tokens_or(usual: Linear, most: int) -> Linear:
    """For weights as the checkpoint has them. More than `most` tokens go the usual way."""

    def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        (tokens, inputs), outputs = x.shape, weight.shape[0]
        if tokens > most or inputs % LANES or not weight.is_contiguous():
            return usual(x, weight, bias)
        out = torch.empty(tokens, outputs, dtype=BF16)
        _multiply_rows(x.contiguous(), weight, out, tokens, outputs, inputs)
        return out if bias is None else out.add_(bias)

    return linear


class PackedLinear:
    """oneDNN's GEMM, and for few tokens a kernel that reads the same packed weights."""

    def __init__(self) -> None:
        self.strips: dict[torch.Size, int] = {}  # their width, for each shape that a kernel reads

    def pack(self, weight: Tensor) -> Tensor:
        """oneDNN promises no layout, so a kernel must first give its result for each shape."""
        packed, (outputs, inputs) = pack(weight), weight.shape
        if inputs % 8 or weight.shape in self.strips:
            return packed
        x = torch.randn(1, inputs, generator=torch.Generator().manual_seed(0)).to(BF16)
        wanted = packed_linear(x, packed, None).float()
        for width in _WIDE, _NARROW:
            size = 2 * (outputs + -outputs % width) * (inputs + -inputs % _DEPTH)
            if torch.ops.mkldnn._nbytes(packed) >= size:
                error = _multiply_packed(x, packed, width) - wanted
                if error.norm() < 0.01 * wanted.norm():
                    self.strips[weight.shape] = width
                    break
        return packed

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if x.shape[0] > _FEW_PACKED or not (width := self.strips.get(weight.shape)):
            return packed_linear(x, weight, bias)
        out = _multiply_packed(x, weight, width)
        return out if bias is None else out.add_(bias)


def _multiply_packed(x: Tensor, weight: Tensor, width: int) -> Tensor:
    (tokens, inputs), outputs = x.shape, weight.shape[0]
    strips, address = -(-outputs // width), torch.ops.mkldnn.data_ptr.default(weight)
    out = torch.empty(tokens, strips * width, dtype=BF16)
    multiply = _multiply_wide_strips if width == _WIDE else _multiply_narrow_strips
    multiply(x.contiguous(), address, out, tokens, strips, inputs)
    return out[:, :outputs].contiguous() if outputs % width else out
