"""Stream-K for a persistent GEMM in Gluon: which program takes which *piece* of the work.

Programs take whole tiles, wave after wave. The tiles that do not fill a last wave are shared out
evenly by chunks of inputs. The program that has such a tile's first chunk adds the others' partial
sums in a fixed order, so results can be repeated bit for bit.
"""

import math
from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

_BAND = gl.constexpr(16)  # tiles of rows, which stay in the L2 cache while the weights pass
_EVEN_ENOUGH = 0.7  # of the programs
_INPUTS_PER_PARTIAL = 128  # multiplying so many takes as long as adding one partial sum
# A flag with this value says that a partial sum is stored. Its reader clears it, and these bits
# are NaNs in every float type, which no data holds. So the flags need not be initialized.
_STORED = gl.constexpr(0x7FFB_7FFD_7FF9_7FFE)


class Work(NamedTuple):
    tiles: gl.tensor  # of rows
    strips: gl.tensor  # of lines
    chunks: gl.tensor  # of inputs
    sharers: gl.tensor  # the programs of the last wave


def plan_programs(tiles: int, inputs: int, multiprocessors: int) -> tuple[int, int]:
    """How many programs to launch, and how many of them share the last wave."""
    last = tiles % multiprocessors or multiprocessors
    most = math.isqrt(inputs // _INPUTS_PER_PARTIAL)  # for one tile
    sharers = last * min(multiprocessors // last, most)  # so that none has pieces of two tiles
    if sharers < _EVEN_ENOUGH * multiprocessors:
        sharers = min(last * most, multiprocessors)
    return multiprocessors if tiles > multiprocessors else sharers, sharers


@gluon.jit
def _rank():
    """A program waits only for higher ranks. These start first, even if not all fit at once."""
    return gl.num_programs(0) - 1 - gl.program_id(0)


@gluon.jit
def _share_start(rank, work):
    """Where this rank's share begins among all chunks of the last wave."""
    chunks = work.tiles * work.strips % gl.num_programs(0) * work.chunks
    return gl.minimum(rank, work.sharers) * chunks // work.sharers


@gluon.jit
def count_pieces(work):
    low, high = _share_start(_rank(), work), _share_start(_rank() + 1, work)
    waves = work.tiles * work.strips // gl.num_programs(0)
    return waves + gl.cdiv(high, work.chunks) - low // work.chunks


@gluon.jit
def find_piece(piece, work):
    """Its tile of rows, its strip of lines, and where its chunks start and stop."""
    tiles, strips, chunks, _ = work
    waves = tiles * strips // gl.num_programs(0)
    index, start, stop = piece * gl.num_programs(0) + _rank(), 0, chunks
    if piece >= waves:
        low, high = _share_start(_rank(), work), _share_start(_rank() + 1, work)
        shared = low // chunks + piece - waves
        index = waves * gl.num_programs(0) + shared
        start, stop = gl.maximum(low - shared * chunks, 0), gl.minimum(high - shared * chunks, stop)
    first, within = index // (_BAND * strips) * _BAND, index % (_BAND * strips)
    height = gl.minimum(tiles - first, _BAND)
    return first + within % height, within // height, start, stop


@gluon.jit
def combine(total, partials, flags, start, stop, work):
    """Hand over the sums of a tile's later chunks, or with its first chunk collect them.

    `partials` and `flags` have room for each of the sharers.
    """
    lines = gl.arange(0, total.shape[0], gl.SliceLayout(1, total.type.layout))[:, None]
    rows = gl.arange(0, total.shape[1], gl.SliceLayout(0, total.type.layout))[None, :]
    at = (rows // 8 * total.shape[0] + lines) * 8 + rows % 8  # contiguous for a warp
    rank, cleared = _rank(), gl.to_tensor(0).to(gl.int64)
    if start > 0:
        gl.store(partials + rank * total.numel + at, total)
        tl.debug_barrier()
        gl.atomic_xchg(flags + rank, _STORED, sem="release")
    else:
        while stop < work.chunks:
            rank += 1
            stop += _share_start(rank + 1, work) - _share_start(rank, work)
            while gl.atomic_cas(flags + rank, _STORED, cleared, sem="acquire") != _STORED:
                pass
            total += gl.load(partials + rank * total.numel + at, cache_modifier=".cg")
    return total
