"""Divide a step's attention into work of even size for the GPU."""

import numpy as np
from numpy.typing import NDArray

from aserve.kernels.batch import ITEM_FIELDS, TILE_TOKENS, VERIFY_TOKENS

Ints = NDArray[np.int32]

_SPLIT_UNIT = 128  # keys; a multiple of the decode kernel's block, and the least worth a merge
_LONE_UNIT = 64  # for a single request, which leaves most of the GPU idle
_MERGES_PER_UNIT = 3  # reading a unit of keys takes about as long as merging so many whole splits
_CHEAP_MERGE = 32  # splits; merging so many is always worth it
EXPANDED_FROM = 129  # tokens of a piece, from which expanding a latent context pays


def decode_items(
    rows: Ints, positions: Ints, target: int, window: int | None = None, mergers: int | None = None
) -> Ints:
    """Items for the step's first tokens: about `target`, and at most that many more than tokens.

    `mergers` is how many programs merge a token's splits, if that is one for each KV head. More
    splits then shorten each program's read but lengthen the merge, and a square root balances them.
    """
    unit = _LONE_UNIT if len(rows) == 1 else _SPLIT_UNIT
    skipped = 0 if window is None else np.maximum(positions + 1 - window, 0) // unit
    units = positions // unit + 1 - skipped
    wanted = units / max(int(units.sum()) / target, 1.0) + 0.5
    if mergers is not None:
        balanced = np.sqrt(_MERGES_PER_UNIT * mergers * units)
        wanted = np.minimum(wanted, np.maximum(balanced, _CHEAP_MERGE))
    spans = -(-units // np.maximum(wanted.astype(np.int32), 1))
    splits = -(-units // spans)
    tokens = np.repeat(np.arange(len(rows)), splits)
    items = np.empty((len(tokens), ITEM_FIELDS), np.int32)
    firsts = (splits.cumsum() - splits)[tokens]
    widths = spans[tokens] * unit
    begins = (np.arange(len(tokens)) - firsts) * widths
    ends = begins + widths
    if isinstance(skipped, np.ndarray):
        # A first split still begins at 0, because the true window may begin before the bound's.
        shift = skipped[tokens] * unit
        begins, ends = np.where(begins, begins + shift, 0), ends + shift
    items[:, 0] = tokens
    items[:, 1] = rows[tokens]
    items[:, 2] = begins
    items[:, 3] = np.minimum(ends, positions[tokens] + 1)
    items[:, 4] = firsts
    items[:, 5] = splits[tokens]
    items[:, 6] = 1
    return items


def verify_items(
    rows: list[int], starts: list[int], counts: list[int], target: int, window: int | None
) -> tuple[Ints, Ints]:
    """Items and merges for decodes with drafts. A request's tokens share one read of its cache."""
    runs, token = [], 0
    for row, start, count in zip(rows, starts, counts, strict=True):
        for done in range(0, count, VERIFY_TOKENS):
            size = min(VERIFY_TOKENS, count - done)
            runs.append((token + done, row, start + done + size - 1, size))
        token += count
    tokens, run_rows, last_positions, sizes = np.array(runs, np.int32).T
    items = decode_items(run_rows, last_positions, target, window)
    merges = np.empty((token, 3), np.int32)
    merges[:, :2] = items[items[:, 2] == 0, 4:6].repeat(sizes, axis=0)
    merges[:, 2] = np.arange(token) - tokens.repeat(sizes)
    items[:, 6] = sizes[items[:, 0]]
    items[:, 0] = tokens[items[:, 0]]
    return items, merges


def prefill_tiles(
    token: int, rows: list[int], starts: list[int], counts: list[int]
) -> list[tuple[int, int, int, int]]:
    """Tiles for pieces that lie from `token` on. The slowest come first, so that none ends late."""
    tiles = []
    for row, start, count in zip(rows, starts, counts, strict=True):
        for done in range(0, count, TILE_TOKENS):
            tiles.append((token + done, row, start + done, min(TILE_TOKENS, count - done)))
        token += count
    return sorted(tiles, key=lambda tile: -tile[2])


def latent_work(
    rows: list[int], starts: list[int], counts: list[int], target: int, room: int
) -> tuple[Ints, ...]:
    """The fields of a `LatentWork`. `room` is how many contexts it may list."""
    row, start, count = np.array([rows, starts, counts], np.int32)
    firsts, absorbed = count.cumsum() - count, np.ones(len(rows), bool)
    tiles: list[tuple[int, int, int, int]] = []
    contexts: list[tuple[int, int, int]] = []
    long = count >= EXPANDED_FROM
    # In a large step, a prompt's start is cheap to expand too. The costliest go first.
    pieces = np.flatnonzero(long | (start == 0) & (count > 1) & (count.sum() >= EXPANDED_FROM))
    for piece in sorted(pieces, key=lambda piece: -counts[piece] * (starts[piece] + counts[piece])):
        end = starts[piece] + counts[piece]
        if len(contexts) - (-end // TILE_TOKENS) <= room:
            line, absorbed[piece] = len(contexts) * TILE_TOKENS, False
            tiles += prefill_tiles(firsts[piece], [line], [starts[piece]], [counts[piece]])
            contexts += [(rows[piece], position, end) for position in range(0, end, TILE_TOKENS)]
    tiles.sort(key=lambda tile: -tile[2])
    tokens = np.flatnonzero(absorbed.repeat(count))
    positions = (start - firsts).repeat(count)[tokens] + tokens
    items = decode_items(row.repeat(count)[tokens], positions.astype(np.int32), target)
    entries = np.column_stack([tokens, items[items[:, 2] == 0, 4:6]])
    lengths = [len(items), len(tiles), len(tokens), len(contexts)]
    return tuple(np.array(part, np.int32) for part in (lengths, items, entries, tiles, contexts))
