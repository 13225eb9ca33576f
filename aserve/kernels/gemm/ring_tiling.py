"""Which GEMMs `ring_gemm` takes, and how it divides them among the multiprocessors."""

from typing import NamedTuple

import triton
from torch import Tensor

from aserve.kernels.gemm.reference import Matrix
from aserve.kernels.hardware import runs_gluon

_MOST_PLAIN_TOKENS, _MOST_FP8_TOKENS = 128, 256
_HUGE = 512 << 20  # bytes of an LM head, which other kernels read as fast at most sizes
_SHORT = 6 << 10  # bytes of a line, up to which a tile is better divided by tokens than by inputs
_MOST_SPLITS = 16
_UNEVEN = 2560  # bytes of each line: multiplying so many takes as long as sharing a tile


class RingTiling(NamedTuple):
    rows: int  # tokens
    lines: int  # of the weights
    depth: int  # bytes of each line in a block
    stages: int
    registers: int
    least: int = 1536  # bytes of each line, for a program that shares a tile

    def tiles(self, tokens: int, lines: int) -> int:
        return -(-tokens // self.rows) * -(-lines // self.lines)


TILINGS = [
    RingTiling(8, 64, 512, 6, 128, least=1024),
    RingTiling(16, 64, 512, 5, 128),
    RingTiling(32, 64, 512, 4, 128),
    RingTiling(64, 64, 256, 6, 128),
    RingTiling(128, 64, 256, 4, 128),
    RingTiling(128, 128, 128, 6, 168),
    RingTiling(256, 128, 128, 4, 168),
]


def fits_ring_gemm(x: Tensor, matrix: Matrix) -> bool:
    """The sizes at which it is about as fast as cuBLAS and the Triton GEMM, or faster.

    With many tokens, cuBLAS gains more from loading the inputs once for a cluster than this kernel
    does from starting early.
    """
    weights, tokens = matrix.values, len(x)
    if matrix.format == "plain":
        takes, most = x.dtype == weights.dtype and x.element_size() == 2, _MOST_PLAIN_TOKENS
    else:
        takes, most = matrix.format == "fp8" and matrix.fp8_inputs, _MOST_FP8_TOKENS
    if matrix.dtype.itemsize > 2:  # larger tiles of it would not fit in shared memory
        most = 64
    least, most = (33, 64) if weights.nbytes > _HUGE else (2, most)
    if not (takes and x.ndim == 2 and least <= tokens <= most):
        return False
    copyable = len(weights) % 16 == weights.shape[1] * weights.element_size() % 16 == 0
    return copyable and weights.is_contiguous() and runs_gluon(x.device)


def choose_tiling(tokens: int, lines: int, line_bytes: int, multiprocessors: int) -> RingTiling:
    """The smallest tiles that make one wave. Larger ones load the inputs fewer times."""
    most = max(triton.next_power_of_2(tokens), TILINGS[0].rows)
    least = most // 2 if tokens > 128 or (tokens > 32 and line_bytes <= _SHORT) else most
    usable = [each for each in TILINGS if least <= each.rows <= most]
    return next((t for t in usable if t.tiles(tokens, lines) <= multiprocessors), usable[-1])


def count_programs(
    tiling: RingTiling, tokens: int, lines: int, line_bytes: int, multiprocessors: int
) -> int:
    """Each takes a tile, or an equal part of one, unless that would leave much of the GPU idle."""
    tiles, places = tiling.tiles(tokens, lines), multiprocessors
    even = tiles * line_bytes / places
    if tiles > places:  # a second wave is cheaper only than sharing large tiles
        whole = tiling.rows >= 128 and tiles <= 2 * places and 2 * line_bytes - even < _UNEVEN
        return tiles if whole else places
    most = min(max(line_bytes // tiling.least, 1), _MOST_SPLITS)
    splits = min(places // tiles, most)
    return places if splits < most and line_bytes / splits - even > _UNEVEN else tiles * splits
