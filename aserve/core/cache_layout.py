"""How layers form cache groups, and how the groups share one pool of pages.

Layers with equal specs form a group, and a request has one page table for each group. A page holds
its tokens for every layer of its group. Groups are cut to about the same number of layers, so that
any page can serve any group: three window layers to each full one make four groups. What a window
frees can then hold another request's full context, and nobody has to size the groups.
"""

import math
from collections import Counter
from itertools import chain
from typing import Literal, NamedTuple

_MOST_GROUPS = 8  # about; each costs the scheduler a page table for every request


class PagedSpec(NamedTuple):
    """The KV cache that one layer needs."""

    kind: Literal["gqa", "mla"]  # decides which metadata its kernels get
    slot: tuple[int, ...]  # the shape of what it keeps for one token
    window: int | None  # how many tokens it attends to, or None for all


class CacheLayout(NamedTuple):
    groups: list[PagedSpec]  # the same list on every stage
    # For each mixer of this stage: its group, and which of the stage's tensors holds its pages.
    # Layers of different groups share a tensor, since they never hold the same page.
    places: list[tuple[int, int]]

    @property
    def tensors(self) -> int:
        return max(tensor for _, tensor in self.places) + 1

    @property
    def numbers_per_slot(self) -> int:
        """What one token of one page takes on this rank."""
        return self.tensors * math.prod(self.groups[0].slot)

    @property
    def windows(self) -> tuple[int | None, ...]:
        return tuple(group.window for group in self.groups)


def lay_out_cache(specs: list[list[PagedSpec]], stage: int, context: int) -> CacheLayout:
    """`specs` has each stage's layers. No request is longer than `context` tokens."""
    # A window that spans the whole context frees nothing, so its layer counts as a full one.
    specs = [
        [spec._replace(window=None) if (spec.window or 0) >= context else spec for spec in own]
        for own in specs
    ]
    counts = Counter(chain(*specs))
    assert len({spec.slot for spec in counts}) == 1, "groups that share pages need equal slots"

    def cut(size: int) -> list[CacheLayout]:
        """Every stage's layout, with groups of at most `size` layers."""
        groups = [spec for spec, count in counts.items() for _ in range(-(-count // size))]
        layouts, dealt = [], Counter[PagedSpec]()
        for own in specs:
            places, filled = [], Counter[int]()
            for spec in own:  # dealt out in turn, so that each stage has a share of each group
                group = groups.index(spec) + dealt[spec] % groups.count(spec)
                places.append((group, filled[group]))
                dealt[spec] += 1
                filled[group] += 1
            layouts.append(CacheLayout(groups, places))
        return layouts

    def cost(layouts: list[CacheLayout]) -> int:
        """A short request's memory on the fullest stage, with the padding of smaller groups."""
        return len(layouts[0].groups) * max(layout.tensors for layout in layouts)

    largest = max(counts.values())
    sizes = range(largest, -(-counts.total() // _MOST_GROUPS) - 1, -1) if len(counts) > 1 else ()
    return min(map(cut, sizes or [largest]), key=cost)[stage]
