"""Exact identities for prefixes of whole pages, which every cache group indexes its pages by."""

from collections.abc import Sequence
from itertools import count
from weakref import WeakValueDictionary

from aserve.core.images import ImageSpan


class Prefix:
    """A node of a trie with one level for each page of tokens."""

    __slots__ = ("__weakref__", "pages", "parent", "serial")

    def __init__(self, parent: "Prefix | None", serial: int) -> None:
        self.parent = parent  # keeps the path alive, even after a window has dropped its pages
        self.serial = serial
        self.pages: dict[int, int] = {}  # by cache group: the page with this prefix's last tokens


class PrefixIndex:
    """A node lives as long as a request, a cached page or a longer prefix refers to it.

    It is found by its parent's serial number and its own tokens. Serials are never reused and the
    tokens are compared, so no hash collision can give a request another prompt's pages. All images
    have the same tokens, so a page with any is also told by their digests.
    """

    def __init__(self, page_size: int) -> None:
        self._page_size = page_size
        self._nodes: WeakValueDictionary[tuple[int, object], Prefix] = WeakValueDictionary()
        self._serials = count(1)

    def extend(
        self,
        path: list[Prefix],
        tokens: list[int],
        pages: int,
        root: object,
        images: Sequence[ImageSpan] = (),
    ) -> None:
        """Grow `path` until it has a node for each of the first `pages` pages of `tokens`."""
        size = self._page_size
        for start in range(len(path) * size, pages * size, size):
            parent = path[-1] if path else self._child(None, root)
            within = [each for each in images if each.start < start + size and start < each.end]
            path.append(self._child(parent, (*tokens[start : start + size], *within)))

    def known_pages(
        self,
        path: list[Prefix],
        tokens: list[int],
        pages: int,
        root: object,
        images: Sequence[ImageSpan] = (),
    ) -> int:
        """`extend`, which also says how many of those pages another request has had."""
        first_new = next(self._serials)
        self.extend(path, tokens, pages, root, images)
        return sum(prefix.serial < first_new for prefix in path)

    def forget(self) -> None:
        """No later request finds a prefix that is known now. Its pages are evicted in turn."""
        self._nodes.clear()

    def _child(self, parent: Prefix | None, label: object) -> Prefix:
        key = parent.serial if parent else 0, label
        if (node := self._nodes.get(key)) is None:
            node = self._nodes[key] = Prefix(parent, next(self._serials))
        return node
