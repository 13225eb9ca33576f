"""The pool of KV cache pages that all cache groups share."""

from collections import OrderedDict
from enum import IntEnum

from aserve.sched.prefixes import Prefix


class Worth(IntEnum):
    """Of an idle page. The least worth is evicted first, and within one the least recently used."""

    LOW = 0
    USUAL = 1
    HIGH = 2


class PagePool:
    """A page is blank, held by one request or more, or idle: held by none, but still cached."""

    def __init__(self, pages: int, most_idle: int | None = None) -> None:
        self._most_idle = pages if most_idle is None else most_idle
        self._holders = [0] * pages
        # A stack, so that memory that was never needed is never touched.
        self._blank = list(reversed(range(pages)))
        self._idle: dict[int, Worth] = {}
        self._queues: list[OrderedDict[int, None]] = [OrderedDict() for _ in Worth]
        self._cached: dict[int, tuple[Prefix, int]] = {}  # a page's prefix and cache group

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def is_idle(self, page: int) -> bool:
        return page in self._idle

    def allocate(self) -> int:
        """Hold a blank page, evicting a cached one if need be. One must be free."""
        if self._blank and len(self._idle) <= self._most_idle:
            page = self._blank.pop()
        else:
            page = next(iter(next(filter(None, self._queues))))
            prefix, group = self._cached.pop(page)
            del prefix.pages[group]
        self.hold(page)
        return page

    def hold(self, page: int) -> None:
        if page in self._idle:
            del self._queues[self._idle.pop(page)][page]
        self._holders[page] += 1

    def cache(self, page: int, prefix: Prefix, group: int) -> None:
        """Offer a full page to later requests, unless another already has the same contents."""
        if prefix.pages.setdefault(group, page) == page:
            self._cached[page] = prefix, group

    def drop(self, page: int, worth: Worth = Worth.USUAL) -> bool:
        """Whether that was the page's last holder."""
        self._holders[page] -= 1
        if self._holders[page]:
            return False
        if page in self._cached:
            self._idle[page] = worth
            self._queues[worth][page] = None
        else:
            self._blank.append(page)
        return True

    def demote(self, page: int) -> None:
        """Take back the `HIGH` worth of a page, if it still has that."""
        if self._idle.get(page) is Worth.HIGH:
            self.hold(page)
            self.drop(page)
