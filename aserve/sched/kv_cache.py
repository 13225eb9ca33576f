"""The KV cache as the scheduler sees it: all cache groups, acting as one."""

from aserve.core.capacity import Capacity
from aserve.core.steps import StepPlan
from aserve.sched.cache_group import CacheGroup
from aserve.sched.paged_group import PagedGroup
from aserve.sched.pages import PagePool
from aserve.sched.prefixes import PrefixIndex
from aserve.sched.request import RequestState
from aserve.sched.state_group import StateGroup


class KVCacheManager:
    """`others` is a number of other requests. Pages stay free for each of them to grow into."""

    def __init__(self, capacity: Capacity) -> None:
        self._page_size = capacity.page_size
        self._reuses_prefixes = capacity.reuses_prefixes
        self._pool = PagePool(capacity.pages, capacity.idle_pages)
        self._prefixes = PrefixIndex(capacity.page_size)
        self.forget_prefixes = self._prefixes.forget
        self._groups: list[CacheGroup] = [
            PagedGroup(index, self._pool, capacity) for index in range(len(capacity.windows))
        ]
        if capacity.snapshots is not None:
            self._groups.append(StateGroup(capacity))
        self._growth = sum(group.growth for group in self._groups)
        self.frees_early = any(group.frees_early for group in self._groups)
        # The last request that did not fit, and how much room there was when it was tried.
        self._refused: tuple[RequestState | None, int] = None, 0

    @property
    def free_pages(self) -> int:
        return self._pool.free

    @property
    def can_grow(self) -> int:
        """How many requests could each be given another page of tokens."""
        quotas = (group.quota // group.growth for group in self._groups if group.growth)
        return min(self._pool.free // self._growth, *quotas)

    def admit(self, request: RequestState, row: int, others: int, plan: StepPlan) -> bool:
        """Give the request a row and its longest cached prefix, if its whole prompt would fit."""
        room = self.can_grow - others
        # Matching a long prompt is slow, so a request that did not fit waits for more room first.
        if self._refused[0] is request and room <= self._refused[1] and others:
            return False
        hit, path, tokens = self._match(request), request.path, len(request.tokens)
        needs = {g: g.pages_to_admit(path, hit, tokens) + others * g.growth for g in self._groups}
        if sum(needs.values()) > self._pool.free or any(n > g.quota for g, n in needs.items()):
            self._refused = request, room
            return False
        self._refused = None, 0
        request.row = row
        for group in self._groups:
            group.admit(request, hit, plan)
        request.planned = request.reserved = hit * self._page_size
        return True

    def reserve(self, request: RequestState, end: int, others: int, plan: StepPlan) -> int:
        """Make room for the positions before `end`. Returns how far there is room, up to `end`."""
        pages = min(-((request.reserved - end) // self._page_size), self.can_grow - others)
        if pages > 0:
            for group in self._groups:
                group.reserve(request.row, pages, plan)
            request.reserved += pages * self._page_size
        return min(end, request.reserved)

    def publish(self, request: RequestState, computed: int) -> None:
        """Offer the whole pages among the first `computed` tokens to other requests."""
        pages = computed // self._page_size
        self._extend_path(request, pages)
        for group in self._groups:
            group.publish(request.row, request.path, pages)

    def retire(self, request: RequestState, computed: int) -> None:
        """Pass to the prefix cache what lies behind every window, and the finished snapshots."""
        self.publish(request, computed)
        for group in self._groups:
            group.retire(request.row, computed)

    def release(self, request: RequestState, computed: int) -> None:
        self.retire(request, computed)
        for group in self._groups:
            group.release(request.row)

    def _match(self, request: RequestState) -> int:
        """The longest prefix, in pages, that every group can resume from."""
        if not self._reuses_prefixes:
            return 0
        # The last token is always computed, because its logits are needed.
        hit, tried = (len(request.tokens) - 1) // self._page_size, None
        if not request.resume_points:
            root, images = request.sampling.cache_root, request.image_spans
            known = self._prefixes.known_pages(request.path, request.tokens, hit, root, images)
            request.resume_points = known, hit
        if request.sampling.prompt_logprobs is not None:
            return 0
        self._extend_path(request, hit)
        while hit != tried:  # a group that can resume at one length may not at a shorter one
            tried = hit
            for group in self._groups:
                hit = group.match(request.path, hit)
        return hit

    def _extend_path(self, request: RequestState, pages: int) -> None:
        root, images = request.sampling.cache_root, request.image_spans
        self._prefixes.extend(request.path, request.tokens, pages, root, images)
