"""All of a step's table look-ups in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.step_layout.reference import RowTables, StepLayout

_BLOCK = 128


@triton.jit(do_not_specialize=["count", "sample_count", "group_stride", "slot_stride"])
def _lay_out_step(
    tokens, samples, tables, out, count, sample_count, row_stride, group_stride, slot_stride,
    GROUPS: tl.constexpr, PAGE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    lengths, token_table, page_table = tables
    ids, positions, slots, sample_positions = out
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    real = index < count
    row = tl.load(tokens + 2 * index, real, 0).to(tl.int64) * row_stride
    position = tl.load(lengths + row) + tl.load(tokens + 2 * index + 1, real, 0)
    tl.store(positions + index, position, real)
    tl.store(ids + index, tl.load(token_table + row + position, real), real)
    for group in tl.static_range(GROUPS):
        page = tl.load(page_table + row + group * group_stride + position // PAGE, real)
        tl.store(slots + group * slot_stride + index, page * PAGE + position % PAGE, real)
    real = index < sample_count
    row = tl.load(samples + index, real, 0).to(tl.int64) * row_stride
    offset = tl.load(samples + sample_count + index, real, 0)
    tl.store(sample_positions + index, tl.load(lengths + row) + offset, real)


def lay_out_step(tokens: Tensor, samples: Tensor, tables: RowTables, out: StepLayout) -> None:
    assert tokens.is_contiguous()
    counts = len(tokens), samples.shape[1]
    _lay_out_step[(triton.cdiv(max(counts), _BLOCK),)](
        tokens, samples, tables[:3], tuple(out), *counts, *tables.pages.stride()[:2],
        out.slots.stride(0), len(out.slots), tables.page_size, _BLOCK,
    )  # fmt: skip
