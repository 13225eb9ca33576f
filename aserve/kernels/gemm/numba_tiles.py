"""BF16 GEMMs of many tokens on a CPU with AVX2, which multiplies only in float32.

A tile of 6 outputs by 16 tokens is summed in 12 of the 16 vector registers. The others hold one
input of those tokens, and a weight. Weights are widened as they are read, 6 rows at a time.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from aserve.kernels.cpu.launch import BF16, FLOAT32, kernel, own_share
from aserve.kernels.cpu.vectors import LANES, given, load, prefetch, read, splat, store
from aserve.kernels.gemm.cpu import FEW_TOKENS

_ROWS = 6
_CACHED = 1 << 16  # activations for one pass over the weights; they stay in the L2 cache


@kernel(BF16, FLOAT32, int, int, int)
def _transpose(arguments):
    """Into [tiles, inputs, the tile's tokens]. The last token also fills the rest of its tile."""
    x, columns, tokens, tiles, inputs = arguments[0]
    for tile in range(tiles):
        for block in own_share(-(-inputs // LANES)):
            for lane in range(LANES):
                start = min(tile * LANES + lane, tokens - 1) * inputs
                for column in range(block * LANES, min(block * LANES + LANES, inputs)):
                    columns[(tile * inputs + column) * LANES + lane] = read(x, start + column)


@kernel(FLOAT32, BF16, BF16, BF16, BF16, int, int, int)
def _multiply_tiles(arguments):
    columns, weight, bias, sums, out, tokens, outputs, inputs = arguments[0]
    tiles, at_once = -(-tokens // LANES), max(_CACHED // (LANES * inputs), 1)
    wide = np.zeros((_ROWS, inputs), np.float32)
    for first in range(0, tiles, at_once):
        for strip in own_share(-(-outputs // _ROWS)):
            row = strip * _ROWS
            rows = min(_ROWS, outputs - row)
            for each in range(rows):
                for column in range(inputs):
                    wide[each, column] = read(weight, (row + each) * inputs + column)
            for tile in range(first, min(first + at_once, tiles)):
                a = b = c = d = e = f = splat(0)
                for column in range(inputs):
                    prefetch(weight, (row + _ROWS) * inputs + _ROWS * column)  # the next strip
                    part = load(columns, (tile * inputs + column) * LANES)
                    a += splat(wide[0, column]) * part
                    b += splat(wide[1, column]) * part
                    c += splat(wide[2, column]) * part
                    d += splat(wide[3, column]) * part
                    e += splat(wide[4, column]) * part
                    f += splat(wide[5, column]) * part
                for each in range(rows):
                    added = splat(read(bias, row + each) if given(bias) else np.float32(0))
                    store(sums, (row + each) * LANES, (a, b, c, d, e, f)[each] + added)
                for lane in range(min(LANES, tokens - tile * LANES)):
                    for at in range(row, row + rows):
                        out[(tile * LANES + lane) * outputs + at] = sums[at * LANES + lane]


def tiled_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    (tokens, inputs), outputs = x.shape, weight.shape[0]
    if tokens <= FEW_TOKENS:
        return F.linear(x, weight, bias)
    tiles = -(-tokens // LANES)
    columns = torch.empty(tiles, inputs, LANES, dtype=FLOAT32)
    _transpose(x.contiguous(), columns, tokens, tiles, inputs)
    sums = torch.empty(outputs, LANES, dtype=BF16)  # of one tile of tokens, until it is transposed
    out = torch.empty(tokens, outputs, dtype=BF16)
    _multiply_tiles(columns, weight.contiguous(), bias, sums, out, tokens, outputs, inputs)
    return out
