"""The cache's pages: who holds them, and which prefixes they can supply again."""

from collections import OrderedDict
from itertools import count

# A full page is known by its own tokens and by the serial number of the prefix before it. Serials
# are never reused and the tokens are compared, so no page can be taken for another prompt's.
Key = tuple[int, tuple[int, ...]]
EMPTY_PREFIX = 0


class Lease:
    """The pages of one request, in order."""

    __slots__ = ("pages", "prefix", "published")

    def __init__(self) -> None:
        self.pages: list[int] = []
        self.published = 0  # how many of them the index has been told of
        self.prefix = EMPTY_PREFIX  # the serial of the tokens in those


class PagePool:
    """A page is blank, held by one lease or more, or idle: held by none but still indexed."""

    def __init__(self, pages: int, page_size: int) -> None:
        self._page_size = page_size
        self._holders = [0] * pages
        # A stack, so that memory that was never needed is never touched.
        self._blank = list(reversed(range(pages)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._index: dict[Key, tuple[int, int]] = {}  # to (page, serial)
        self._keys: dict[int, Key] = {}
        self._serials = count(EMPTY_PREFIX + 1)

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def lease(self, tokens: list[int], *, reuse: bool, spare: int) -> Lease | None:
        """Pages for all of `tokens`, if `spare` more stay free. Those `published` are computed."""
        lease = Lease()
        # The last token is always computed, because its logits are needed.
        while reuse and (lease.published + 1) * self._page_size < len(tokens):
            hit = self._index.get(self._next_key(lease, tokens))
            if hit is None:
                break
            page, lease.prefix = hit
            lease.pages.append(page)
            lease.published += 1
        missing = -(-len(tokens) // self._page_size) - lease.published
        if missing + sum(page in self._idle for page in lease.pages) + spare > self.free:
            return None
        for page in lease.pages:
            self._idle.pop(page, None)
            self._holders[page] += 1
        for _ in range(missing):
            self.extend(lease)
        return lease

    def extend(self, lease: Lease) -> int:
        """Add a page to the lease. One must be free."""
        if self._blank:
            page = self._blank.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            del self._index[self._keys.pop(page)]
        self._holders[page] = 1
        lease.pages.append(page)
        return page

    def publish(self, lease: Lease, tokens: list[int], computed: int) -> None:
        """Offer the full pages among the first `computed` tokens to later requests."""
        for page in lease.pages[lease.published : computed // self._page_size]:
            key = self._next_key(lease, tokens)
            owner, lease.prefix = self._index.setdefault(key, (page, next(self._serials)))
            if owner == page:
                self._keys[page] = key
            lease.published += 1

    def release(self, lease: Lease) -> None:
        # Last page first: the end of a prefix is of no use once its start is evicted.
        while lease.pages:
            page = lease.pages.pop()
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            if page in self._keys:
                self._idle[page] = None
            else:
                self._blank.append(page)

    def _next_key(self, lease: Lease, tokens: list[int]) -> Key:
        start = lease.published * self._page_size
        return lease.prefix, tuple(tokens[start : start + self._page_size])
