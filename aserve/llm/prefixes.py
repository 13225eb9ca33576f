"""The frontend's estimate of what a group's prefix cache holds, from the requests that it ran.

Only routing depends on it. The ranks compare real tokens, so a wrong estimate costs time alone.
"""

from collections import OrderedDict

# Blocks grow with their position, and long ones are hashed from a sample of their tokens. A prompt
# of a million tokens then has a few hundred, and a match is underestimated by 1/32 at most.
_BLOCKS_PER_DOUBLING = 32
_SAMPLES_PER_BLOCK = 64

Block = tuple[int, int]  # a hash of the root and of all that precedes its end, and its tokens


class BlockChain:
    """A sequence of tokens as whole blocks, which are multiples of the cache's pages."""

    __slots__ = ("_hash", "_rest", "_size", "blocks", "end", "length")

    def __init__(self, page_size: int, root: object) -> None:
        self.blocks: list[Block] = []
        self.length = 0
        self._size = page_size  # of the next block
        self.end = 0  # of the last block
        self._hash = hash(root)
        self._rest: list[int] = []  # the tokens after the last block

    def extend(self, tokens: list[int]) -> None:
        self.length += len(tokens)
        tokens = self._rest + tokens if self._rest else tokens
        start, size = 0, self._size
        while start + size <= len(tokens):
            stride = max(size // _SAMPLES_PER_BLOCK, 1)
            self._hash = hash((self._hash, *tokens[start : start + size : stride]))
            self.blocks.append((self._hash, size))
            start += size
            self.end += size
            if self.end == 2 * _BLOCKS_PER_DOUBLING * size:
                size *= 2
        self._size, self._rest = size, tokens[start:]


class PrefixIndex:
    """Like the cache itself, it keeps the blocks in use, and idle ones in the room that is left."""

    def __init__(self, cache_tokens: int) -> None:
        self.cache_tokens = cache_tokens
        self.used_tokens = 0  # a block that open requests share counts once
        self._users: dict[Block, int] = {}
        self._idle: OrderedDict[Block, None] = OrderedDict()  # the least recently used first
        self._idle_tokens = 0

    def __len__(self) -> int:
        return len(self._users) + len(self._idle)

    def match(self, blocks: list[Block]) -> list[int]:
        """For each block of the longest known prefix, how many open requests use it."""
        found = []
        for block in blocks:
            if not (users := self._users.get(block, 0)) and block not in self._idle:
                break
            found.append(users)
        return found

    def acquire(self, blocks: list[Block]) -> None:
        for block in blocks:
            users = self._users.get(block, 0)
            self._users[block] = users + 1
            if not users:
                self.used_tokens += block[1]
                if block in self._idle:
                    del self._idle[block]
                    self._idle_tokens -= block[1]
        self._evict()

    def release(self, blocks: list[Block], computed: int) -> None:
        """The first `computed` blocks stay cached. A sequence's end is evicted before its start."""
        for index in reversed(range(len(blocks))):
            block = blocks[index]
            if users := self._users.pop(block) - 1:
                self._users[block] = users
                continue
            self.used_tokens -= block[1]
            if index < computed:
                self._idle[block] = None
                self._idle_tokens += block[1]
        self._evict()

    def forget_idle(self) -> None:
        self._idle.clear()
        self._idle_tokens = 0

    def _evict(self) -> None:
        while self._idle and self._idle_tokens + self.used_tokens > self.cache_tokens:
            (_, tokens), _ = self._idle.popitem(last=False)
            self._idle_tokens -= tokens
