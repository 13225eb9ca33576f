"""How layers form cache groups, and how the groups share one pool of pages.

Layers with equal specs form a group, and a request has one page table for each group. A page holds
its tokens for every layer of its group. Groups are cut to about the same number of layers, so that
any page can serve any group: three window layers to each full one make four groups. What a window
frees can then hold another request's full context, and nobody has to size the groups.

A stage's pool is a few tensors of equal width. Layers of different groups share a tensor, since
they never hold the same page. Layers with narrow slots are *packed*: several lie side by side in
each page of one tensor.
"""

import math
from collections import Counter
from itertools import chain
from typing import Literal, NamedTuple

from aserve.core.errors import StartupError

_MOST_GROUPS = 12  # about; each costs the scheduler a page table for every request


class PagedSpec(NamedTuple):
    """A KV cache that one layer needs."""

    kind: Literal["gqa", "mla", "vectors"]  # decides which metadata its kernels get
    slot: tuple[int, ...]  # the shape of what it keeps in one slot
    window: int | None  # how many tokens it attends to, or None for all
    tokens_per_slot: int = 1  # more in a compressed cache

    @property
    def numbers_per_token(self) -> int:
        return -(-math.prod(self.slot) // self.tokens_per_slot)


class StateSpec(NamedTuple):
    """What one recurrent layer keeps for each request."""

    state: tuple[int, int, int]  # heads, value size, key size; in float32
    channels: int  # of its convolution
    taps: int  # how many tokens that convolution spans
    gates: int  # further inputs of a token, which are not convolved


class CacheLayout(NamedTuple):
    groups: list[PagedSpec]  # every stage has the same ones
    places: list[tuple[int, int]]  # for each cache of this stage: its group, and its index there
    # Only from `lay_out_vectors`: where each cache starts in a page, in numbers for each token.
    offsets: tuple[int, ...] = ()
    page_multiple: int = 1  # a page's tokens must be a multiple of this, to hold whole slots

    @property
    def width(self) -> int:
        """The numbers that each tensor has for one token of one page."""
        return math.lcm(*(math.prod(group.slot) for group in self.groups))

    @property
    def packs(self) -> list[int]:
        """By group: how many of its layers share a tensor."""
        return [self.width // math.prod(group.slot) for group in self.groups]

    @property
    def tensors(self) -> int:
        packs = self.packs
        return max((index // packs[group] + 1 for group, index in self.places), default=0)

    @property
    def numbers_per_slot(self) -> int:
        """What one token of one page takes on this rank."""
        return self.tensors * self.width

    @property
    def windows(self) -> tuple[int | None, ...]:
        return tuple(group.window for group in self.groups)


def lay_out_cache(
    specs: list[list[PagedSpec]],
    stage: int,
    context: int,
    agreed: list[list[PagedSpec]] | None = None,
) -> CacheLayout:
    """`specs` has each stage's layers. No request is longer than `context` tokens.

    Shards may be uneven, so every rank forms its groups by the same rank's specs, `agreed`.
    """
    specs, agreed = (_without_idle_windows(each, context) for each in (specs, agreed or specs))
    own = dict(zip(chain(*agreed), chain(*specs), strict=True))
    if [own[spec] for spec in chain(*agreed)] != [*chain(*specs)]:
        raise StartupError(
            "This tp divides the KV heads of the model and of its drafter unevenly, and not alike. "
            "Use one that divides both."
        )
    counts = Counter(chain(*agreed))
    packs = dict(zip(counts, CacheLayout([*counts], []).packs, strict=True))
    needs = [-(-count // packs[spec]) for spec, count in counts.items()]  # tensors

    def cut(size: int) -> list[CacheLayout]:
        """Every stage's layout, with groups that fill `size` tensors at most."""
        groups = [s for s, need in zip(counts, needs, strict=True) for _ in range(-(-need // size))]
        layouts, dealt = [], Counter[PagedSpec]()
        for layers in agreed:
            places, filled = [], Counter[int]()
            for spec in layers:  # dealt out in turn, so that each stage has a share of each group
                group = groups.index(spec) + dealt[spec] % groups.count(spec)
                places.append((group, filled[group]))
                dealt[spec] += 1
                filled[group] += 1
            layouts.append(CacheLayout(groups, places))
        return layouts

    def cost(layouts: list[CacheLayout]) -> tuple[int, int]:
        """The fullest stage's memory for a token of a short request, and of a long one."""
        windows, tensors = layouts[0].windows, max(layout.tensors for layout in layouts)
        return len(windows) * tensors, windows.count(None) * tensors

    sizes = range(max(needs), -(-sum(needs) // _MOST_GROUPS) - 1, -1) if len(counts) > 1 else ()
    groups, places, *_ = min(map(cut, sizes or [max(needs)]), key=cost)[stage]
    return CacheLayout([own[spec] for spec in groups], places)


def _without_idle_windows(specs: list[list[PagedSpec]], context: int) -> list[list[PagedSpec]]:
    """A window that spans the whole context frees nothing, so its layer counts as a full one."""
    return [
        [spec._replace(window=None) if (spec.window or 0) >= context else spec for spec in layers]
        for layers in specs
    ]
