"""The cache layout of models whose layers keep several caches of unlike sizes, as DeepSeek V4's do.

Their kernels take a page's stride, so any caches can lie side by side in one page. All those that
keep the whole context form one group, whose page then sets the size of every page in the pool. The
caches with a window are packed into as few further groups as fit in pages of that size.
"""

import math

from aserve.core.cache_layout import CacheLayout, PagedSpec

_MOST_WINDOW_GROUPS = 40  # each costs a page table for every request
_TOLERANCE = 1.05  # pages may be this much larger than the smallest possible, for fewer groups


def lay_out_vectors(specs: list[list[PagedSpec]], stage: int) -> CacheLayout:
    """`specs` has each stage's caches, which are the same on all of the stage's ranks."""
    windows = [spec.window for caches in specs for spec in caches]
    full, window = None in windows, max(filter(None, windows), default=None)

    def pack(caches: list[PagedSpec], groups: int) -> tuple[int, list[tuple[int, int]]]:
        """A page's width, and each cache's group and offset. The widest take their places first."""
        filled, places = [0] * (full + groups), {}
        for index, spec in sorted(enumerate(caches), key=lambda each: -each[1].numbers_per_token):
            group = min(range(full, len(filled)), key=filled.__getitem__) if spec.window else 0
            places[index] = group, filled[group]
            filled[group] += spec.numbers_per_token
        return max(filled), [place for _, place in sorted(places.items())]

    # With no full context to keep, pages of any size are used up, so one group will do.
    counts = range(1, _MOST_WINDOW_GROUPS + 1) if window and full else [int(not full)]
    widest = {count: max(pack(caches, count)[0] for caches in specs) for count in counts}
    groups = next(n for n in counts if widest[n] <= _TOLERANCE * min(widest.values()))
    width, places = pack(specs[stage], groups)
    return CacheLayout(
        groups=[PagedSpec("vectors", (width,), w) for w in [None] * full + [window] * groups],
        places=[(group, 0) for group, _ in places],
        offsets=tuple(offset for _, offset in places),
        page_multiple=math.lcm(*(spec.tokens_per_slot for caches in specs for spec in caches)),
    )
