"""Prefill attention, warp-specialized for Hopper in Gluon.

A program stays on its multiprocessor and takes item after item: a tile of queries, for one head.
One warp loads queries, keys and values with TMA, running ahead into the next item. Two warpgroups
take half of the tile each, and compute a block's softmax while the tensor cores multiply the
previous block's values. Blocks of keys go from the newest to the oldest.
"""

from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from aserve.kernels.attention.softmax import FLOOR
from aserve.kernels.batch import TILE_FIELDS, TILE_TOKENS, LatentWork, WorkLists
from aserve.kernels.constants import LOG2_E
from aserve.kernels.dependent_launch import await_previous, dependent_launch
from aserve.kernels.hardware import multiprocessors, runs_gluon
from aserve.kernels.ring import await_stage, claim_stage, make_ring, release_stage

_KEYS = gl.constexpr(128)  # to a block
_ROWS = gl.constexpr(TILE_TOKENS // 2)  # of a warpgroup
_STAGES = gl.constexpr(2)  # of keys, and of values
_FIELDS = gl.constexpr(TILE_FIELDS)
_COALESCED = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


class Heads(NamedTuple):
    """Where the heads lie in a token's queries and in its line of the context."""

    total: int
    group: int  # heads that share a KV head
    query_stride: int
    key_stride: int
    value_offset: int  # from a KV head's key
    page: int | None  # None where a tile names its context's first line in place of a row
    window: int | None = None


@gluon.constexpr_function
def _accumulator(columns):
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def _allocate(source, STAGES: gl.constexpr):
    shape: gl.constexpr = [STAGES, 1, source.block_shape[1], source.block_shape[2]]
    return gl.allocate_shared_memory(source.dtype, shape, source.layout)


@gluon.jit
def _make_stream(sources, STAGES: gl.constexpr, READERS: gl.constexpr):
    """A ring, and a buffer for each part of a head: latent attention has a rotary part too."""
    return make_ring(STAGES, READERS), [_allocate(source, STAGES) for source in sources]


@gluon.jit
def _fetch(stream, number, sources, block, row, columns):
    ring, buffers = stream
    rotary: gl.constexpr = sources[1].block_type.nbytes if len(buffers) > 1 else 0
    stage, full = claim_stage(ring, number, sources[0].block_type.nbytes + rotary)
    for part in gl.static_range(len(buffers)):
        corner, buffer = [block, row, columns[part]], buffers[part].index(stage)
        hopper.tma.async_copy_global_to_shared(sources[part], corner, full, buffer)


@gluon.jit
def _await_parts(stream, number):
    stage = await_stage(stream[0], number)
    return [each.index(stage).reshape([each.shape[2], each.shape[3]]) for each in stream[1]]


@gluon.jit
def _read_item(work, lap, HEADS: gl.constexpr):
    """This program's item in this lap: its head and its tile's fields. Past the last, zeros.

    The slowest tiles come first, so laps that alternate in direction give all programs like sums.
    """
    items, tiles = work
    programs, own = gl.num_programs(0), gl.program_id(0)
    item = lap * programs + gl.where(lap % 2 == 0, own, programs - 1 - own)
    tile, real = tiles + item // HEADS.total * _FIELDS, item < items
    token, row = gl.load(tile, real, 0), gl.load(tile + 1, real, 0)
    return item % HEADS.total, token, row, gl.load(tile + 2, real, 0), gl.load(tile + 3, real, 0)


@gluon.jit
def _span(first, count, WINDOW: gl.constexpr):
    """Where the newest block that a tile sees starts, and how many blocks it sees."""
    oldest = 0 if WINDOW is None else gl.maximum(first + 1 - WINDOW, 0) // _KEYS
    newest = (first + count - 1) // _KEYS
    return newest * _KEYS, newest + 1 - oldest


@gluon.jit
def _load(streams, queries, context, work, page_table, row_pages, HEADS: gl.constexpr):
    lap, number = 0, 0
    head, token, row, first, count = _read_item(work, lap, HEADS)
    while count > 0:
        columns = head * HEADS.query_stride, head * queries[len(queries) - 1].block_shape[2]
        for half in gl.static_range(2):
            _fetch(streams[0], 2 * lap + half, queries, 0, token + half * _ROWS, columns)
        column = head // HEADS.group * HEADS.key_stride
        start, blocks = _span(first, count, HEADS.window)
        # Slots past the end hold stale data, which may not be finite. So the newest block is read
        # from before its start, where TMA fills in zeros, up to the tile's last token.
        shift = first + count - start - _KEYS
        for _ in range(blocks):
            if HEADS.page is None:
                block = (row + start) // _KEYS
            else:
                page = gl.load(page_table + row.to(gl.int64) * row_pages + start // HEADS.page)
                block = page * (HEADS.page // _KEYS) + start % HEADS.page // _KEYS
            keys = column, HEADS.total * HEADS.key_stride
            _fetch(streams[1], number, context, block, shift, keys)
            _fetch(streams[2], number, context, block, shift, [column + HEADS.value_offset])
            start, shift, number = start - _KEYS, 0, number + 1
        lap += 1
        head, token, row, first, count = _read_item(work, lap, HEADS)


@gluon.jit
def _start_scores(query, keys, number):
    scores = gl.zeros([_ROWS, _KEYS], gl.float32, _accumulator(_KEYS))
    parts = _await_parts(keys, number)
    for part in gl.static_range(len(parts)):
        right = parts[part].permute([1, 0])
        scores = hopper.warpgroup_mma(query[part], right, scores, use_acc=part > 0, is_async=True)
    return scores


@gluon.jit
def _start_mixing(weights, values, number, out):
    return hopper.warpgroup_mma(weights, _await_parts(values, number)[0], out, is_async=True)


@gluon.jit
def _mask(scores, own, padding, WINDOW: gl.constexpr):
    """`own` is the column of the first query's key. The first `padding` columns have no keys."""
    columns = gl.arange(0, _KEYS, gl.SliceLayout(0, scores.type.layout))[None, :]
    rows = gl.arange(0, _ROWS, gl.SliceLayout(1, scores.type.layout))[:, None]
    # Only these two bits of a column depend on the thread. The rest is then a constant, which
    # takes no register.
    columns, lane = columns & ~6, columns & 6
    last = own + rows - lane
    visible = (columns <= last) & (columns >= padding - lane)
    if WINDOW is not None:
        visible &= columns > last - WINDOW
    return gl.where(visible, scores, float("-inf"))


@gluon.jit
def _weigh(scores, peak, scale):
    """The online softmax's weights, its new maximum, and the factor for what it has summed."""
    higher = gl.maximum(peak, gl.max(scores, 1) * scale)
    return gl.exp2(scores * scale - higher[:, None]), higher, gl.exp2(peak - higher)


@gluon.jit
def _by_row(factors, like):
    return gl.convert_layout(factors, gl.SliceLayout(1, like.type.layout), True)[:, None]


@gluon.jit
def _sum_by_thread(weights):
    """Four threads hold a row. Each keeps a sum of its own, which saves shuffles in every block."""
    return gl.sum(gl.sum(weights.reshape(_ROWS, _KEYS // 8, 4, 2), 3), 1)


@gluon.jit
def _attend_half(streams, work, outputs, sinks, scale, HALF: gl.constexpr, HEADS: gl.constexpr):
    """One warpgroup's rows of every item. A sink counts as a key with no value."""
    queries, keys, values = streams
    size: gl.constexpr = values[1][0].shape[3]
    dtype: gl.constexpr = outputs.dtype.element_ty
    operand: gl.constexpr = gl.DotOperandLayout(0, _accumulator(size), 2)
    lap, number = 0, 0
    head, token, _row, first, count = _read_item(work, lap, HEADS)
    while count > 0:
        upcoming = _read_item(work, lap + 1, HEADS)
        start, blocks = _span(first, count, HEADS.window)
        position, padding = first + HALF * _ROWS, start + _KEYS - first - count
        sink = FLOOR if sinks is None else gl.load(sinks + head) * LOG2_E  # the first maximum
        parts = _await_parts(queries, 2 * lap + HALF)
        query = [part.load(gl.DotOperandLayout(0, _accumulator(_KEYS), 2)) for part in parts]
        scores = hopper.warpgroup_mma_wait(0, [_start_scores(query, keys, number)])
        release_stage(queries[0], HALF)
        release_stage(keys[0], number)
        scores = _mask(scores, position - start + padding, padding, HEADS.window)
        wide, peak, shrink = _weigh(scores, sink, scale)
        total, weights = _sum_by_thread(wide), gl.convert_layout(wide.to(dtype), operand)
        out = gl.zeros([_ROWS, size], gl.float32, _accumulator(size))
        for _ in range(1, blocks):
            scoring = _start_scores(query, keys, number + 1)
            mixing = _start_mixing(weights, values, number, out)
            scores = hopper.warpgroup_mma_wait(1, [scoring])
            release_stage(keys[0], number + 1)
            start -= _KEYS
            edge = start + _KEYS - 1 > position
            if HEADS.window is not None:
                edge |= start < position + _ROWS - HEADS.window
            if edge:
                scores = _mask(scores, position - start, 0, HEADS.window)
            wide, peak, shrink = _weigh(scores, peak, scale)
            total = total * _by_row(shrink, total) + _sum_by_thread(wide)
            # This passes at once, but its branch keeps ptxas from moving the next wait before the
            # softmax, which would then overlap nothing.
            await_stage(values[0], number)
            out, wide = hopper.warpgroup_mma_wait(0, [mixing, wide])
            release_stage(values[0], number)
            weights = gl.convert_layout(wide.to(dtype), operand)
            out *= _by_row(shrink, out)
            number += 1
        mixing = _start_mixing(weights, values, number, out)
        mass = gl.convert_layout(gl.sum(total, 1), peak.type.layout)
        if sinks is not None:
            mass += gl.exp2(sink - peak)
        out = hopper.warpgroup_mma_wait(0, [mixing])
        release_stage(values[0], number)
        result = gl.convert_layout((out * _by_row(1 / mass, out)).to(dtype), _COALESCED)
        rows = HALF * _ROWS + gl.arange(0, _ROWS, gl.SliceLayout(1, _COALESCED))[:, None]
        columns = gl.arange(0, size, gl.SliceLayout(0, _COALESCED))[None, :]
        at = outputs + ((token + rows) * HEADS.total + head) * size + columns
        gl.store(at, result, rows < count)
        lap, number = lap + 1, number + 1
        head, token, _row, first, count = upcoming


@gluon.jit
def _prefill_hopper(
    query, keys, rotary_query, rotary_keys, outputs, lengths, tiles, page_table, sinks, scale,
    row_pages, HEADS: gl.constexpr, PDL: gl.constexpr,
):  # fmt: skip
    queries = (query,) if rotary_query is None else (query, rotary_query)
    context = (keys,) if rotary_keys is None else (keys, rotary_keys)
    streams = (
        _make_stream(queries, 2, 1),  # a stage for each half of the tile
        _make_stream(context, _STAGES, 2),
        _make_stream((keys,), _STAGES, 2),
    )
    hopper.fence_async_shared()
    await_previous(PDL)
    work = gl.load(lengths + 1) * HEADS.total, tiles
    gl.warp_specialize(
        [
            (_attend_half, (streams, work, outputs, sinks, scale, gl.constexpr(0), HEADS)),
            (_attend_half, (streams, work, outputs, sinks, scale, gl.constexpr(1), HEADS)),
            (_load, (streams, queries, context, work, page_table, row_pages, HEADS)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[240, 24],
    )


def fits_hopper(context: Tensor, size: int, page: int = TILE_TOKENS) -> bool:
    """Whether `attend_tiles` takes heads of this size, in pages of this many tokens."""
    shaped = context.element_size() == 2 and size in (64, 128) and page % _KEYS.value == 0
    return shaped and runs_gluon(context.device)


def attend_tiles(
    queries: Tensor,
    context: Tensor,
    outputs: Tensor,
    page_table: Tensor,
    work: WorkLists | LatentWork,
    scale: float,
    heads: Heads,
    *,
    sinks: Tensor | None = None,
    rotary: Tensor | None = None,
) -> None:
    """Fill in the outputs of the tiles' tokens.

    `rotary` is a second part of each head's query. It meets a part of the keys that all heads
    share, and that ends each line of the context.
    """
    blocks = context.view(len(context) // _KEYS.value, _KEYS.value, -1)
    _prefill_hopper[(multiprocessors(context.device),)](
        *_describe(queries, blocks, outputs.shape[2]),
        *((None, None) if rotary is None else _describe(rotary, blocks, rotary.shape[2])),
        outputs, work.lengths, work.tiles, page_table, sinks, scale * LOG2_E.value,
        page_table.stride(0), heads, num_warps=4, **dependent_launch(context),
    )  # fmt: skip


def _describe(queries: Tensor, blocks: Tensor, size: int) -> list[TensorDescriptor]:
    swizzled = gl.NVMMASharedLayout(128, 16, rank=3)
    return [
        TensorDescriptor.from_tensor(queries.flatten(1)[None], [1, _ROWS.value, size], swizzled),
        TensorDescriptor.from_tensor(blocks, [1, _KEYS.value, size], swizzled),
    ]
