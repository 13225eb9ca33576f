"""The cache group of recurrent layers: one state for each request, and snapshots for prefix hits.

A request's state lies in the slot of its row, so it needs no allocation. A snapshot is a copy that
the kernels write as they pass a page boundary, if the row's page table names a slot for it. They
are taken at a prompt's resume points and after each page of a reply, as far as slots are free.
"""

from collections import deque
from dataclasses import dataclass, field

from aserve.core.capacity import Capacity
from aserve.core.steps import StepPlan
from aserve.sched.pages import PagePool, Worth
from aserve.sched.prefixes import Prefix
from aserve.sched.request import RequestState


@dataclass(slots=True)
class _RowState:
    request: RequestState
    prefill: int  # how many tokens it had when it was admitted
    reserved: int  # pages
    unwritten: deque[tuple[int, int]] = field(default_factory=deque)  # (boundary, snapshot)
    latest: int | None = None  # the newest finished snapshot of its reply, which it still holds


class StateGroup:
    growth = quota = 0  # it takes nothing from the pool of pages
    frees_early = True

    def __init__(self, capacity: Capacity) -> None:
        assert capacity.snapshots is not None
        self._capacity = capacity
        self._index = len(capacity.windows)
        self._snapshots = PagePool(capacity.snapshots)
        self._first_slot = capacity.rows + 1  # after the rows' own, and the one for padding
        # Replies leave half of the snapshots to prompts and to conversations that have paused.
        self._kept_free = capacity.snapshots // 2
        self._rows: dict[int, _RowState] = {}

    def match(self, path: list[Prefix], most: int) -> int:
        return next((hit for hit in range(most, 0, -1) if self._index in path[hit - 1].pages), 0)

    def pages_to_admit(self, path: list[Prefix], hit: int, tokens: int) -> int:
        return 0

    def admit(self, request: RequestState, hit: int, plan: StepPlan) -> None:
        self._rows[request.row] = _RowState(request, len(request.tokens), hit)
        slot = 0
        if hit:
            # It is copied before this step's forward pass, so it need not stay held.
            snapshot = request.path[hit - 1].pages[self._index]
            self._snapshots.hold(snapshot)
            self._snapshots.drop(snapshot)
            slot = self._first_slot + snapshot
        plan.state_restores.append((request.row, slot, hit * self._capacity.page_size))

    def reserve(self, row: int, pages: int, plan: StepPlan) -> None:
        state = self._rows[row]
        for index in range(state.reserved, state.reserved + pages):
            slot = 0
            if self._wants_snapshot(state, index + 1):
                snapshot = self._snapshots.allocate()
                state.unwritten.append((index + 1, snapshot))
                slot = self._first_slot + snapshot
            plan.page_writes.append((row, self._index, index, slot))
        state.reserved += pages

    def publish(self, row: int, path: list[Prefix], pages: int) -> None:
        """A snapshot cannot be read in the step that writes it, so `retire` offers it."""

    def retire(self, row: int, computed: int) -> None:
        state, size = self._rows[row], self._capacity.page_size
        # Accepted drafts enter the state only in the request's next step.
        absorbed = max(computed - self._capacity.rollback, min(computed, state.prefill))
        while state.unwritten and state.unwritten[0][0] * size <= absorbed:
            boundary, snapshot = state.unwritten.popleft()
            self._snapshots.cache(snapshot, state.request.path[boundary - 1], self._index)
            if boundary * size <= state.prefill:
                self._snapshots.drop(snapshot)
                continue
            if state.latest is not None:
                self._snapshots.drop(state.latest, Worth.LOW)
            state.latest = snapshot

    def release(self, row: int) -> None:
        state = self._rows.pop(row)
        for _, snapshot in state.unwritten:
            self._snapshots.drop(snapshot)
        if state.latest is not None:
            self._snapshots.drop(state.latest)

    def _wants_snapshot(self, state: _RowState, boundary: int) -> bool:
        request, end = state.request, boundary * self._capacity.page_size
        if end < state.prefill:
            return boundary in request.resume_points and self._snapshots.free > 0
        return end < request.limit and self._snapshots.free > self._kept_free
