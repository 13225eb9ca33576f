"""Which rows of a grouped GEMM each expert takes."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor


class ExpertGroups(NamedTuple):
    """Which expert multiplies which rows. A pair is a token and one of its choices."""

    pairs: int
    # By expert, and then a zero: a counter for a GEMM that hands out its tiles as programs finish.
    counts: Tensor | None  # None where `members` is just each pair's expert
    members: Tensor  # [experts, tokens]: each expert's pairs


@triton.jit
def find_tile(counts, tile, EXPERTS: tl.constexpr, ROWS: tl.constexpr):
    """The tile's expert (EXPERTS or more past the last tile), and its offset among their pairs."""
    each = tl.arange(0, triton.next_power_of_2(EXPERTS))
    sizes = tl.cdiv(tl.load(counts + each, each < EXPERTS, 0), ROWS)
    before = tl.cumsum(sizes) <= tile
    return tl.sum(before.to(tl.int32)), (tile - tl.sum(tl.where(before, sizes, 0))) * ROWS
