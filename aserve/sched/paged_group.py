"""The cache group of attention layers: pages for the whole context, or for a sliding window."""

from dataclasses import dataclass, field

from aserve.core.capacity import Capacity
from aserve.core.steps import StepPlan
from aserve.sched.pages import PagePool, Worth
from aserve.sched.prefixes import Prefix
from aserve.sched.request import RequestState


@dataclass(slots=True)
class _PageTable:
    first: int  # the index of the first page that is still held
    pages: list[int]  # from that one on
    published: int  # pages before this index have been offered to the prefix cache
    wanted: list[range]  # the indices that a hit at each of the request's resume points needs
    passed: list[int] = field(default_factory=list)  # the wanted pages that the window has left


class PagedGroup:
    growth = 1

    def __init__(self, index: int, pool: PagePool, capacity: Capacity) -> None:
        self._index = index
        self._pool = pool
        self._capacity = capacity
        self._window = capacity.windows[index]
        self._tables: dict[int, _PageTable] = {}  # by row
        self.frees_early = self._window is not None
        # What windows free must not let requests hold more context than `kv_cache_tokens`.
        asked = None if self.frees_early else capacity.asked_tokens
        self.quota = capacity.pages_of(asked) if asked else capacity.pages

    def match(self, path: list[Prefix], most: int) -> int:
        if self._window is None:
            return next((n for n in range(most) if self._index not in path[n].pages), most)
        # From the end, so that a hit costs one window's look-ups however long the prompt is.
        hit = checked = most
        while checked > self._first_visible(hit):
            checked -= 1
            if self._index not in path[checked].pages:
                hit = checked
        return hit

    def pages_to_admit(self, path: list[Prefix], hit: int, tokens: int) -> int:
        capacity, reused = self._capacity, self._hit_pages(path, hit)
        fresh = capacity.pages_of(tokens) - hit
        if self._window is not None:
            at_once = capacity.window_pages(self._window) + capacity.pages_of(capacity.step_tokens)
            fresh = min(fresh, at_once - len(reused))
        return fresh + sum(map(self._pool.is_idle, reused))

    def admit(self, request: RequestState, hit: int, plan: StepPlan) -> None:
        row, pages = request.row, self._hit_pages(request.path, hit)
        wanted = [range(self._first_visible(point), point) for point in request.resume_points]
        table = _PageTable(self._first_visible(hit), pages, hit, wanted)
        self._tables[row] = table
        for index, page in enumerate(table.pages, table.first):
            self.quota -= self._pool.is_idle(page)
            self._pool.hold(page)
            plan.page_writes.append((row, self._index, index, page))

    def reserve(self, row: int, pages: int, plan: StepPlan) -> None:
        table = self._tables[row]
        self.quota -= pages
        for _ in range(pages):
            page = self._pool.allocate()
            plan.page_writes.append((row, self._index, table.first + len(table.pages), page))
            table.pages.append(page)

    def publish(self, row: int, path: list[Prefix], pages: int) -> None:
        table = self._tables[row]
        for index in range(table.published, pages):
            self._pool.cache(table.pages[index - table.first], path[index], self._index)
        table.published = max(table.published, pages)

    def retire(self, row: int, computed: int) -> None:
        table = self._tables[row]
        behind = max(self._first_visible(computed // self._capacity.page_size) - table.first, 0)
        for index, page in enumerate(table.pages[:behind], table.first):
            if any(index in span for span in table.wanted):
                self.quota += self._pool.drop(page, Worth.HIGH)
                table.passed.append(page)
            else:
                self.quota += self._pool.drop(page, Worth.LOW)
        del table.pages[:behind]
        table.first += behind

    def release(self, row: int) -> None:
        # The last page is evicted first: the end of a prefix is useless without its start.
        table = self._tables.pop(row)
        for page in table.passed:
            self._pool.demote(page)
        for page in reversed(table.pages):
            self.quota += self._pool.drop(page)

    def _first_visible(self, page: int) -> int:
        """The earliest page that the first token of this page attends to."""
        if self._window is None:
            return 0
        size = self._capacity.page_size
        return max(page * size + 1 - self._window, 0) // size

    def _hit_pages(self, path: list[Prefix], hit: int) -> list[int]:
        return [prefix.pages[self._index] for prefix in path[self._first_visible(hit) : hit]]
