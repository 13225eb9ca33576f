"""After ranks fail: which request may be to blame. No I/O."""

from collections import deque
from collections.abc import Collection

from aserve.llm.generation import Generation

_STRIKES_TO_SUSPECT = 2
_STRIKES_TO_CONVICT = 4  # the last two earned alone
# One token proves little: it comes from the prompt's step, and the fault may be in decoding.
_TOKENS_TO_CLEAR = 3


class Triage:
    """A request earns a strike for each failure in a row between which it got nowhere.

    Strikes follow a request from replica to replica, but a suspect goes no further. The replica
    that it last brought down runs its suspects alone, until each has made a few tokens.
    """

    def __init__(self, replicas: int) -> None:
        self._suspects: list[deque[Generation]] = [deque() for _ in range(replicas)]
        self._strikes: dict[Generation, int] = {}
        self._lengths: dict[Generation, int] = {}  # each one's tokens at its last strike

    def blame(self, replica: int, submitted: Collection[Generation]) -> Generation | None:
        """Record a failure of ranks that held these requests. Returns one that is convicted."""
        alone = self.on_trial(replica)
        for generation in [each for each in self._strikes if self._cleared(each)]:
            del self._strikes[generation], self._lengths[generation]
        for generation in submitted:
            self._strikes[generation] = self._strikes.get(generation, 0) + 1
            self._lengths[generation] = len(generation.tokens)
        if alone is None:
            suspects = (each for each in submitted if self._strikes[each] >= _STRIKES_TO_SUSPECT)
            self._suspects[replica].extend(suspects)
        return alone if alone and self._strikes[alone] >= _STRIKES_TO_CONVICT else None

    def on_trial(self, replica: int) -> Generation | None:
        """The request that this replica has to run alone now, if any."""
        suspects = self._suspects[replica]
        while suspects and self._cleared(suspects[0]):
            suspects.popleft()
        return suspects[0] if suspects else None

    def suspects(self) -> set[Generation]:
        return {generation for suspects in self._suspects for generation in suspects}

    def dismiss(self, replica: int) -> None:
        """Free the suspects of a replica that will never run again. They keep their strikes."""
        self._suspects[replica].clear()

    def _cleared(self, generation: Generation) -> bool:
        made = len(generation.tokens) - self._lengths.get(generation, 0)
        return generation.ended or made >= _TOKENS_TO_CLEAR
