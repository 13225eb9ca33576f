"""How many drafts pay, by how often they have been accepted and by what they cost."""

from aserve.core.capacity import DrafterSpec

_MEMORY = 0.98  # of the acceptance rate, for each verified piece
_FIRST_TRIALS = 12  # before which the rate is not trusted, and all drafts are tried
_FIRST_REST, _LONGEST_REST = 512, 8192  # steps


class DraftBudget:
    def __init__(self, drafter: DrafterSpec) -> None:
        self.block = drafter.block
        self._drafter = drafter
        self._successes = self._trials = 0.0
        self._resting, self._next_rest = 0, _FIRST_REST

    def observe(self, drafted: int, accepted: int) -> None:
        """Each accepted draft is a success, and the first rejected one a failure."""
        if not self._resting:
            self._successes = self._successes * _MEMORY + accepted
            self._trials = self._trials * _MEMORY + min(accepted + 1, drafted)

    def rests(self) -> bool:
        """Call this once a step. A drafter that rests follows only prompts."""
        self._resting = max(self._resting - 1, 0)
        return self._resting > 0

    def choose(self, requests: int, most: int) -> int:
        """The number of drafts with the most expected tokens for the time.

        Keeping a drafter's cache up to date costs about as much as one draft. So where no number
        pays, the drafter rests.
        """
        if self._trials < _FIRST_TRIALS or not most:
            return most
        rate = self._successes / self._trials
        best = max(range(1, most + 1), key=lambda count: self._gain(rate, count, requests))
        if self._trials < 2 * _FIRST_TRIALS:
            return best
        if self._gain(rate, best, requests) > 1:
            self._next_rest = _FIRST_REST
            return best
        self._successes = self._trials = 0.0
        self._resting, self._next_rest = self._next_rest, min(2 * self._next_rest, _LONGEST_REST)
        return 0

    def _gain(self, rate: float, count: int, requests: int) -> float:
        """Tokens for the time, against a step with no drafter."""
        block, pass_cost, token_cost, verify_cost = self._drafter
        plain = 1 + token_cost * (requests - 1)
        added = verify_cost + (1 if block else count) * pass_cost + token_cost * requests * count
        return sum(rate**drafts for drafts in range(count + 1)) * plain / (plain + added)
