"""After the ranks fail: which request may be to blame, and whether to try again. No I/O."""

from collections import deque
from collections.abc import Collection

from aserve.llm.generation import Generation

FAILURES_TO_GIVE_UP = 8
_STRIKES_TO_SUSPECT = 2
_STRIKES_TO_CONVICT = 4  # the last two earned alone
# One token proves little: it comes from the prompt's step, and the fault may be in decoding.
_TOKENS_TO_CLEAR = 3


class Triage:
    """A request earns a strike for each failure in a row between which it got nowhere.

    Suspects are then run alone, one after another, until each has made a few tokens.
    """

    def __init__(self) -> None:
        self.fruitless = 0  # failures since a rank last delivered a token
        self._suspects: deque[Generation] = deque()
        self._strikes: dict[Generation, int] = {}
        self._lengths: dict[Generation, int] = {}  # each one's tokens at its last strike

    @property
    def hopeless(self) -> bool:
        return self.fruitless >= FAILURES_TO_GIVE_UP

    def blame(self, submitted: Collection[Generation]) -> Generation | None:
        """Record a failure of ranks that held these requests. Returns one that is convicted."""
        self.fruitless += 1
        alone = self.suspect()
        for generation in [each for each in self._strikes if self._cleared(each)]:
            del self._strikes[generation], self._lengths[generation]
        for generation in submitted:
            self._strikes[generation] = self._strikes.get(generation, 0) + 1
            self._lengths[generation] = len(generation.tokens)
        if alone is None:
            self._suspects.extend(g for g in submitted if self._strikes[g] >= _STRIKES_TO_SUSPECT)
        return alone if alone and self._strikes[alone] >= _STRIKES_TO_CONVICT else None

    def suspect(self) -> Generation | None:
        """The request that has to run alone now, if any."""
        while self._suspects and self._cleared(self._suspects[0]):
            self._suspects.popleft()
        return self._suspects[0] if self._suspects else None

    def _cleared(self, generation: Generation) -> bool:
        made = len(generation.tokens) - self._lengths.get(generation, 0)
        return generation.ended or made >= _TOKENS_TO_CLEAR
