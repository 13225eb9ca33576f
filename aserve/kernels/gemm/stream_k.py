"""Stream-K for a persistent GEMM in Gluon: which program takes which *piece* of the work.

Programs take whole tiles, wave after wave. The tiles that do not fill a last wave are shared out
evenly by chunks of inputs. The program that has such a tile's first chunk adds the others' partial
sums in a fixed order, so results can be repeated bit for bit.

`ring_gemm` has a schedule of its own, and shares only that exchange: `hand_over` and `collect`.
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
def own_rank():
    """A program waits only for higher ranks. These start first, even if not all fit at once."""
    return gl.num_programs(0) - 1 - gl.program_id(0)


@gluon.jit
def _share_start(rank, work):
    """Where this rank's share begins among all chunks of the last wave."""
    chunks = work.tiles * work.strips % gl.num_programs(0) * work.chunks
    return gl.minimum(rank, work.sharers) * chunks // work.sharers


@gluon.jit
def count_pieces(work):
    low, high = _share_start(own_rank(), work), _share_start(own_rank() + 1, work)
    waves = work.tiles * work.strips // gl.num_programs(0)
    return waves + gl.cdiv(high, work.chunks) - low // work.chunks


@gluon.jit
def find_piece(piece, work):
    """Its tile of rows, its strip of lines, and where its chunks start and stop."""
    tiles, strips, chunks, _ = work
    waves = tiles * strips // gl.num_programs(0)
    index, start, stop = piece * gl.num_programs(0) + own_rank(), 0, chunks
    if piece >= waves:
        low, high = _share_start(own_rank(), work), _share_start(own_rank() + 1, work)
        shared = low // chunks + piece - waves
        index = waves * gl.num_programs(0) + shared
        start, stop = gl.maximum(low - shared * chunks, 0), gl.minimum(high - shared * chunks, stop)
    first, within = index // (_BAND * strips) * _BAND, index % (_BAND * strips)
    height = gl.minimum(tiles - first, _BAND)
    return first + within % height, within // height, start, stop


@gluon.jit
def count_helpers(stop, work):
    """How many of the next ranks have chunks of a tile whose first piece ends at `stop`."""
    other = own_rank()
    while stop < work.chunks:
        other += 1
        stop += _share_start(other + 1, work) - _share_start(other, work)
    return other - own_rank()


@gluon.jit
def _by_thread(total):
    """Flattened so that each thread has runs of four, and a warp's runs are contiguous."""
    parts = total.reshape(total.shape[0] // 16, 2, 8, total.shape[1] // 8, 4, 2)
    flat = parts.permute(3, 0, 2, 4, 1, 5).reshape(total.numel)
    layout: gl.constexpr = gl.BlockedLayout([4], [32], [gl.num_warps()], [0])
    return gl.convert_layout(flat, layout, assert_trivial=True), gl.arange(0, total.numel, layout)


@gluon.jit
def hand_over(total, partials, flags):
    """Store the sums of a tile's later chunks. `partials` and `flags` have room for each rank."""
    flat, at = _by_thread(total)
    gl.store(partials + own_rank() * total.numel + at, flat)
    tl.debug_barrier()
    gl.atomic_xchg(flags + own_rank(), _STORED, sem="release")


@gluon.jit
def collect(total, partials, flags, count):
    """Add what the next `count` ranks hand over. A thread awaits each, and clears its flag."""
    threads: gl.constexpr = 32 * gl.num_warps()
    together: gl.constexpr = min(max(64 * threads // total.numel, 1), 4)  # as registers allow
    flat, at = _by_thread(total)
    if count > 0:
        each = gl.arange(0, threads, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
        stored = gl.full_like(each, _STORED, dtype=gl.int64)
        gl.inline_asm_elementwise(
            "{ .reg .pred p; .reg .b64 flag; setp.le.s32 p, $2, 0; @p bra DONE;"
            " AGAIN: ld.acquire.gpu.b64 flag, [$1]; setp.ne.b64 p, flag, $3; @p bra AGAIN;"
            " st.relaxed.gpu.b64 [$1], 0; DONE: mov.u32 $0, 0; }", "=r,l,r,l",
            [flags + own_rank() + 1 + each, count - each, stored],
            gl.int32, is_pure=False, pack=1,
        )  # fmt: skip
        tl.debug_barrier()
        for first in range(0, count, together):
            for other in gl.static_range(together):
                theirs = partials + (own_rank() + 1 + first + other) * total.numel
                flat += gl.load(theirs + at, first + other < count, 0.0, cache_modifier=".cg")
    parts = flat.reshape(total.shape[1] // 8, total.shape[0] // 16, 8, 4, 2, 2)
    whole = parts.permute(1, 4, 2, 0, 3, 5).reshape(total.shape)
    return gl.convert_layout(whole, total.type.layout, assert_trivial=True)
