"""Cut a step's attention into work of even size for the GPU. See `batch.py` for the fields."""

import numpy as np
from numpy.typing import NDArray

from aserve.kernels.batch import ITEM_FIELDS, TILE_TOKENS

Ints = NDArray[np.int32]

_SPLIT_UNIT = 128  # keys; a multiple of the decode kernel's block, and the least worth a merge


def decode_items(rows: Ints, positions: Ints, target: int) -> Ints:
    """Items for the step's first tokens: about `target`, and at most that many more than tokens."""
    units = positions // _SPLIT_UNIT + 1
    share = max(int(units.sum()) / target, 1.0)
    spans = -(-units // np.maximum((units / share + 0.5).astype(np.int32), 1))
    splits = -(-units // spans)
    tokens = np.repeat(np.arange(len(rows)), splits)
    items = np.empty((len(tokens), ITEM_FIELDS), np.int32)
    firsts = (splits.cumsum() - splits)[tokens]
    widths = spans[tokens] * _SPLIT_UNIT
    items[:, 0] = tokens
    items[:, 1] = rows[tokens]
    items[:, 2] = (np.arange(len(tokens)) - firsts) * widths
    items[:, 3] = np.minimum(items[:, 2] + widths, positions[tokens] + 1)
    items[:, 4] = firsts
    items[:, 5] = splits[tokens]
    return items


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
