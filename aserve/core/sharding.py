"""How a tensor is divided among the ranks of a stage. No size has to be a multiple of theirs."""

import math
from itertools import pairwise

from msgspec import Struct


class Shard(Struct, frozen=True):
    """The part of a stored tensor that one rank holds."""

    shape: tuple[int, ...]
    axis: int = 0
    spans: tuple[range, ...] = ()  # along the axis; none for the whole tensor
    stack: range | None = None  # of a stack of matrices, the ones that are held

    @property
    def held(self) -> tuple[int, ...]:
        """The shape of the part."""
        size = sum(map(len, self.spans)) if self.spans else self.shape[self.axis]
        shape = self.shape if self.stack is None else (len(self.stack), *self.shape[1:])
        return (*shape[: self.axis], size, *shape[self.axis + 1 :])

    @property
    def numel(self) -> int:
        return math.prod(self.held)


def split_evenly(size: int, parts: int) -> list[range]:
    """The earlier parts are the larger."""
    share, extra = divmod(size, parts)
    return [range(*ends) for ends in pairwise(n * share + min(n, extra) for n in range(parts + 1))]


def split_aligned(size: int, parts: int, finest: int = 1) -> list[range]:
    """Split at multiples of 128 or 16 if the parts stay about even: kernels work in such blocks."""
    for grain in 128, max(finest, 16):
        blocks = -(-size // grain)
        if blocks >= 4 * parts or size % (grain * parts) == 0 or grain == finest:
            spans = split_evenly(blocks, parts)
            return [range(span.start * grain, min(span.stop * grain, size)) for span in spans]
    return split_evenly(size, parts)


def split_heads(heads: int, kv_heads: int, parts: int) -> list[tuple[range, range]]:
    """Each rank's query heads and KV heads. Ranks that outnumber the KV heads hold copies."""
    group = heads // kv_heads
    if parts <= kv_heads:
        return [(scaled(kv, group), kv) for kv in split_evenly(kv_heads, parts)]
    return [
        (shifted(queries, kv * group), range(kv, kv + 1))
        for kv, holders in enumerate(split_evenly(parts, kv_heads))
        for queries in split_evenly(group, len(holders))
    ]


def scaled(span: range, factor: int) -> range:
    return range(span.start * factor, span.stop * factor)


def shifted(span: range, offset: int) -> range:
    return range(span.start + offset, span.stop + offset)
