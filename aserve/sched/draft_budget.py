"""How many drafts pay, by how often they have been accepted and by what they cost."""

from aserve.core.capacity import DrafterSpec

_MEMORY = 0.98  # of the acceptance rate, for each verified piece
_FIRST_TRIALS = 12  # before which the rate is not trusted, and all drafts are tried
_PROBE_PERIOD = 24  # steps between single drafts while none pays, which keep the rate current
_HOPELESS = 0.1  # a rate at which even keeping the drafter's cache up to date is a loss
_FIRST_REST, _LONGEST_REST = 512, 8192  # steps


class DraftBudget:
    def __init__(self, drafter: DrafterSpec) -> None:
        self.block = drafter.block
        self._drafter = drafter
        self._successes = self._trials = 0.0
        self._unprobed = self._resting = 0
        self._next_rest = _FIRST_REST

    def observe(self, drafted: int, accepted: int) -> None:
        """Each accepted draft is a success, and the first rejected one a failure."""
        if self._resting:
            return
        self._successes = self._successes * _MEMORY + accepted
        self._trials = self._trials * _MEMORY + min(accepted + 1, drafted)
        if self._trials < 2 * _FIRST_TRIALS:
            return
        if self._successes < _HOPELESS * self._trials:
            self._successes = self._trials = 0.0
            self._resting, self._next_rest = (
                self._next_rest,
                min(2 * self._next_rest, _LONGEST_REST),
            )
        else:
            self._next_rest = _FIRST_REST

    def rests(self) -> bool:
        """Call this once a step. A drafter that rests does not run at all."""
        self._resting = max(self._resting - 1, 0)
        return self._resting > 0

    def choose(self, requests: int, most: int) -> int:
        """The number of drafts with the most expected tokens for the time."""
        if self._trials < _FIRST_TRIALS:
            return most
        rate = self._successes / self._trials
        best = max(range(most + 1), key=lambda count: self._speed(rate, count, requests))
        # A poor rate is confirmed at once, so that the drafter can rest.
        self._unprobed = 0 if best or rate < _HOPELESS else (self._unprobed + 1) % _PROBE_PERIOD
        return best or min(most, int(not self._unprobed))

    def _speed(self, rate: float, count: int, requests: int) -> float:
        block, pass_cost, token_cost = self._drafter
        passes = min(count, 1) if block else count
        tokens = sum(rate**drafts for drafts in range(count + 1))
        return tokens / (1 + passes * pass_cost + token_cost * (requests * (count + 1) - 1))
