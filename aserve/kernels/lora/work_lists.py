"""Group a step's tokens by adapter, on the host."""

import numpy as np

_SMALL_STEP = 512  # tokens


def tile_height(tokens: int) -> int:
    return 16 if tokens <= _SMALL_STEP else 64


def most_tiles(tokens: int, height: int, slots: int) -> int:
    """Each slot, and the base model, may end in a tile that is not full."""
    return min(tokens, (tokens - 1) // height + 1 + slots)


def list_tiles(token_slots: np.ndarray, height: int, slots: int) -> tuple[np.ndarray, np.ndarray]:
    """The `order` and `tiles` of a `LoraWork`, from each token's slot."""
    tiles, start = [], 0
    for slot, count in enumerate(np.bincount(token_slots + 1).tolist(), -1):
        tiles += [(slot, start + at, min(count - at, height)) for at in range(0, count, height)]
        start += count
    tiles += [(-1, 0, 0)] * (most_tiles(len(token_slots), height, slots) - len(tiles))
    return token_slots.argsort(kind="stable"), np.array(tiles)
