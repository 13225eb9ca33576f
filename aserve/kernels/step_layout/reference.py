"""Resolve a step against the request tables.

A step is planned before the one ahead of it has decided how many drafts to accept, so the host
names each token only by its row and its offset from that row's length.
"""

from typing import NamedTuple

from torch import Tensor


class RowTables(NamedTuple):
    """Views of one table, so they all have the same stride between rows."""

    lengths: Tensor  # by row: how many of its tokens are in the cache
    tokens: Tensor  # [rows, positions]
    pages: Tensor  # [rows, cache groups, pages of a row]
    page_size: int


class StepLayout(NamedTuple):
    ids: Tensor  # by token
    positions: Tensor
    slots: Tensor  # [cache groups, tokens]
    sample_positions: Tensor  # by sample: the position that its token will have


def lay_out_step(tokens: Tensor, samples: Tensor, tables: RowTables, out: StepLayout) -> None:
    """`tokens` is [tokens, (row, offset)], and `samples` is [(row, offset), samples]."""
    count, size = len(tokens), tables.page_size
    rows, offsets = tokens.unbind(1)
    out.positions[:count] = positions = tables.lengths[rows] + offsets
    out.ids[:count] = tables.tokens[rows, positions]
    pages = tables.pages[rows, : len(out.slots), positions // size]
    out.slots[:, :count] = pages.T * size + positions % size
    out.sample_positions[:] = tables.lengths[samples[0]] + samples[1]
