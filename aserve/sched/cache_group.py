"""What the KV cache manager asks of each group of layers."""

from typing import Protocol

from aserve.core.steps import StepPlan
from aserve.sched.prefixes import Prefix
from aserve.sched.request import RequestState


class CacheGroup(Protocol):
    """A group keeps its own record for each row, and tells the device of changes through the plan.

    `path` has a node for each whole page of a request's tokens, and `hit` counts such pages. So a
    group that keeps a fixed state for each request can resume wherever it has a snapshot.
    """

    growth: int  # pages that a request takes from the pool for each further page of tokens
    frees_early: bool  # whether `retire` has to be called
    quota: int  # how many more pages it may hold, whatever the pool has

    def match(self, path: list[Prefix], most: int) -> int:
        """The longest hit up to `most` from which this group can resume. It changes nothing."""

    def pages_to_admit(self, path: list[Prefix], hit: int, tokens: int) -> int:
        """The most free pages that a prompt of `tokens` takes at once, when resumed at `hit`."""

    def admit(self, request: RequestState, hit: int, plan: StepPlan) -> None:
        """Take what `match` found."""

    def reserve(self, row: int, pages: int, plan: StepPlan) -> None:
        """Make room for so many further pages of tokens. The pool has enough."""

    def publish(self, row: int, path: list[Prefix], pages: int) -> None:
        """The first `pages` are final, in time for any step from this one on: offer them."""

    def retire(self, row: int, computed: int) -> None:
        """No step in flight computes a position before `computed`: free what only those needed."""

    def release(self, row: int) -> None:
        """No step in flight uses the row."""
