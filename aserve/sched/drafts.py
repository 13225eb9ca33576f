"""Guess a reply's next tokens from the last time that its text said the same thing.

A guess is computed like any decode, beside the token before it. It counts only if that token's
sample turns out to be the guess. Noise depends on seed and position alone, so the reply is the one
that would have come without guessing.
"""

from aserve.core.sampling import Sampling

MOST_TOKENS = 64  # in a step with guesses; beyond that, more tokens are no longer nearly free
_KEY = 3  # tokens
_SHORTEST_MATCH = 4
_LONGEST_DRAFT = 31


def can_draft(sampling: Sampling) -> bool:
    """Penalties and grammars make each token depend on the one sampled before it."""
    penalized = sampling.presence_penalty or sampling.frequency_penalty
    return not penalized and sampling.repetition_penalty == 1 and sampling.grammar is None


class Drafter:
    __slots__ = ("_accepted", "_followers", "_indexed", "_needed")

    def __init__(self) -> None:
        self._followers: dict[tuple[int, ...], int] = {}  # where the token after a key last stood
        self._indexed = _KEY
        self._needed = _SHORTEST_MATCH
        self._accepted = 0  # of the last draft

    def guess(self, tokens: list[int], skip: int, most: int) -> list[int]:
        """What comes after `tokens` and `skip` more. A longer match earns a longer draft."""
        for position in range(self._indexed, len(tokens)):
            self._followers[tuple(tokens[position - _KEY : position])] = position
        self._indexed = max(len(tokens), _KEY)
        source = self._followers.get(tuple(tokens[-_KEY:]))
        if source is None:
            return []
        matched, enough = _KEY, min(source, self._needed + _LONGEST_DRAFT)
        while matched < enough and tokens[source - 1 - matched] == tokens[-1 - matched]:
            matched += 1
        if matched < self._needed:
            return []
        # A copy that an edit broke off tends to go on as long as before.
        count = min(2 * matched - _SHORTEST_MATCH + self._accepted, _LONGEST_DRAFT, most)
        period = len(tokens) - source  # a short one is a loop, which goes on
        return [tokens[source + (skip + ahead) % period] for ahead in range(count)]

    def learn(self, accepted: int) -> None:
        """Each draft that misses raises the bar, so that text which only rhymes costs little."""
        self._needed = _SHORTEST_MATCH if accepted > 1 else self._needed + 2
        self._accepted = accepted
