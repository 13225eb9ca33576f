"""The limits that every rank and the scheduler share, and how many tokens a pool of pages holds."""

from bisect import bisect_right
from typing import NamedTuple

from msgspec import Struct

from aserve.core.images import EncoderSpec

LONGEST_DRAFT = 31  # the kernel that accepts drafts compares this many
_VERIFY_TOKENS = 64  # beyond this many in a step, further tokens are no longer nearly free


class CacheSizes(NamedTuple):
    """What one rank has room for."""

    pages: int
    rows: int
    snapshots: int = 0


class DrafterSpec(NamedTuple):
    """Costs are shares of the target's step for one token."""

    block: int  # the tokens of one pass that makes all drafts, or 0 for a pass each
    pass_cost: float
    token_cost: float  # of each further token in the target's step
    verify_cost: float = 0.0  # of having any drafts in that step


class Capacity(Struct, frozen=True, kw_only=True):
    rows: int  # requests that run at once
    step_tokens: int
    mixed_step_tokens: int | None = None  # a lower limit, while some request decodes
    max_model_len: int  # one request of this length always fits
    pages: int  # in the pool that all cache groups share
    page_size: int
    windows: tuple[int | None, ...] = (None,)  # by cache group
    asked_tokens: int | None = None  # the option `kv_cache_tokens`
    idle_pages: int | None = None  # the most that only the prefix cache may hold, if not all
    reuses_prefixes: bool = True
    # Only for a model with recurrent layers: how many states the prefix cache can keep, and how
    # many draft tokens a request's state can take back.
    snapshots: int | None = None
    rollback: int = 0
    asked_drafts: int | None = None  # by `num_speculative_tokens`, or by the drafter
    drafter: DrafterSpec | None = None
    encoder: EncoderSpec | None = None  # of images. Only the first stage knows it
    adapter_slots: int = 1  # LoRA adapters that can run at once
    pooling: bool = False  # the model embeds or reranks, and has no pages

    @property
    def page_tables(self) -> int:
        """Of each row. A model with recurrent layers has a last one that names snapshots."""
        return len(self.windows) + (self.snapshots is not None)

    @property
    def most_drafts(self) -> int:
        """For one request in one step."""
        most = self.verify_tokens if self.snapshots is None else self.rollback
        return min(most, self.asked_drafts or most, LONGEST_DRAFT)

    def drafts_each(self, requests: int) -> int:
        """The most drafts for which a step of so many decodes has room."""
        return max(min(self.verify_tokens // max(requests, 1) - 1, self.most_drafts), 0)

    @property
    def cache_tokens(self) -> int:
        return self.tokens_in(self.pages)

    @property
    def verify_tokens(self) -> int:
        """The most tokens in a step that has drafts."""
        return min(_VERIFY_TOKENS, self.rows, self.step_tokens)

    def free_tokens(self, free_pages: int) -> int:
        return self.cache_tokens * free_pages // max(self.pages, 1)

    def pages_of(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def window_pages(self, window: int) -> int:
        """The most pages that one decoding request holds in a group with this window."""
        return self.pages_of(window - 1) + 1

    def pages_for(self, tokens: int, requests: int) -> int:
        """Enough pages for this much context, however it is divided among so many requests."""
        whole = self.pages_of(tokens)
        prefill = 2 * self.pages_of(self.step_tokens)  # the chunks of two overlapping steps
        return sum(
            whole if window is None else min(whole, requests * self.window_pages(window) + prefill)
            for window in self.windows
        )

    def tokens_in(self, pages: int, requests: int | None = None) -> int:
        """The inverse of `pages_for`, by default for as many requests as can run."""
        most = pages
        if None not in self.windows:  # then any length fits, once every request's windows do
            most = self.pages_of(self.asked_tokens or self.rows * self.max_model_len)
        lengths = range(0, (most + 1) * self.page_size, self.page_size)
        fitting = bisect_right(
            lengths, pages, key=lambda n: self.pages_for(n, requests or self.rows)
        )
        return lengths[fitting - 1]
