"""Choose a request's data-parallel group, by load and by cached prefix. No I/O.

Both are counted in tokens of prefill, and a request goes where load less saving is lowest.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from aserve.core.capacity import Capacity
from aserve.llm.generation import Generation
from aserve.llm.prefixes import BlockChain, PrefixIndex

# An open request adds this to its group's load, and a share of the prompt tokens that it computes.
_REQUEST_LOAD = 32
_PROMPT_LOAD = 1 / 8
# A shorter match is ignored, or a chat template's header would draw every prompt to one cache.
_LEAST_MATCH = 1 / 8


class _Route(NamedTuple):
    chain: BlockChain
    cached_blocks: int  # when it was placed
    load: int


class Group:
    """What the router knows of one scheduler and its cache."""

    def __init__(self, capacity: Capacity) -> None:
        self.rows = capacity.rows
        self.prefixes = PrefixIndex(capacity.cache_tokens)
        self.routes: dict[Generation, _Route] = {}  # in order of arrival
        self.load = 0
        self.last_chosen = 0

    def has_room(self, requests: int, tokens: int) -> bool:
        """Whether so many more could run at once, beside those that it holds."""
        fits = self.prefixes.used_tokens + tokens <= self.prefixes.cache_tokens
        return fits and len(self.routes) + requests <= self.rows


class Router:
    def __init__(self, capacities: Sequence[Capacity]) -> None:
        self.groups = [Group(capacity) for capacity in capacities]
        self._page_size = capacities[0].page_size
        self._reuses_prefixes = capacities[0].reuses_prefixes
        self._choices = itertools.count(1)

    def reset(self, group: int, capacity: Capacity) -> None:
        """The group has new ranks, and so an empty cache."""
        self.groups[group] = Group(capacity)

    def place(self, generation: Generation, candidates: Sequence[int]) -> int:
        """A group in which it can run at once comes first. Equal groups take turns."""
        root = generation.job.sampling.cache_root if self._reuses_prefixes else generation.began
        chain = BlockChain(self._page_size, root)
        chain.extend(generation.job.distinct_prompt())
        if generation.tokens:
            chain.extend(generation.tokens)
        *_, chosen, cached_blocks = min(self._offer(index, chain) for index in candidates)
        cached = sum(tokens for _, tokens in chain.blocks[:cached_blocks])
        load = _REQUEST_LOAD + int((chain.length - cached) * _PROMPT_LOAD)
        group = self.groups[chosen]
        group.routes[generation] = _Route(chain, cached_blocks, load)
        group.load += load
        group.last_chosen = next(self._choices)
        group.prefixes.acquire(chain.blocks)
        return chosen

    def release(self, generation: Generation) -> None:
        """It has left its group. The cache there keeps its reply too, which a next turn repeats."""
        group = self.groups[generation.group]
        chain, computed, load = group.routes.pop(generation)
        group.load -= load
        if made := _made_since_placed(generation, chain):
            acquired = len(chain.blocks)
            chain.extend(generation.tokens[-made:])
            group.prefixes.acquire(chain.blocks[acquired:])
            computed = len(chain.blocks)
        group.prefixes.release(chain.blocks, computed)

    def misplaced(self, candidates: Sequence[int]) -> Generation | None:
        """A request that waits in a full group, while another group could run it at once."""
        groups = [self.groups[index] for index in candidates]
        for full in groups:
            if len(full.routes) < 2 or full.has_room(0, 0):
                continue
            newest, (chain, _, _) = next(reversed(full.routes.items()))
            movable = not _made_since_placed(newest, chain)
            if movable and any(group.has_room(1, chain.length) for group in groups):
                return newest
        return None

    def _offer(self, index: int, chain: BlockChain) -> tuple[bool, float, int, int, int]:
        """The lowest wins. It ends with the group's index, and the blocks that the group has."""
        group = self.groups[index]
        users = group.prefixes.match(chain.blocks)
        cached, in_use, saving = 0, 0, 0.0
        for (_, tokens), count in zip(chain.blocks, users, strict=False):
            cached += tokens
            in_use += tokens if count else 0
            # A prefix that many requests use at once, such as a system prompt, is worth a copy in
            # another group, since they all gain from it. A conversation's own history is not.
            saving += tokens / (1 + count)
        cost = group.load - (saving if cached >= chain.length * _LEAST_MATCH else 0)
        needed = chain.end - in_use
        return not group.has_room(1, needed), cost, group.last_chosen, index, len(users)


def _made_since_placed(generation: Generation, chain: BlockChain) -> int:
    return len(generation.job.prompt) + len(generation.tokens) - chain.length
