"""What the scheduler remembers about a request, and about a step in flight."""

from dataclasses import dataclass, field

from aserve.core.messages import Submit
from aserve.core.steps import PromptScores
from aserve.sched.drafts import Drafter, can_draft
from aserve.sched.pages import Lease


class Request:
    """Tokens known and tokens planned: every step narrows the gap, and every sample reopens it."""

    __slots__ = (
        "drafter", "ended", "id", "last_step", "lease", "limit", "planned", "prompt_length",
        "row", "running", "sampling", "scored", "stops", "tokens",
    )  # fmt: skip

    def __init__(self, submit: Submit, max_model_len: int, speculates: bool) -> None:
        self.id = submit.id
        self.tokens = submit.tokens  # without those that steps in flight are sampling
        self.prompt_length = submit.prompt_length
        self.sampling = submit.sampling
        self.stops = frozenset(submit.sampling.stop_token_ids)
        self.limit = min(submit.prompt_length + submit.sampling.max_tokens, max_model_len)
        # The first prompt position whose logprob is still owed.
        self.scored = self.prompt_length if submit.sampling.prompt_logprobs is None else 1
        self.drafter = Drafter() if speculates and can_draft(submit.sampling) else None
        self.running = False  # admitted, and neither preempted nor ended since
        self.ended = False
        # A request that stops running keeps its row and lease until `last_step` has retired.
        self.row = -1
        self.lease = Lease()
        self.last_step = -1
        self.planned = 0  # tokens that are in the cache once every step in flight has run

    def unreported(self, scores: PromptScores) -> PromptScores | None:
        """Drop the positions that were reported before a preemption, and count the rest."""
        seen = self.scored - scores.start
        if seen >= len(scores.logprobs):
            return None
        fresh = PromptScores(self.scored, scores.logprobs[seen:], scores.alternatives[seen:])
        self.scored += len(fresh.logprobs)
        return fresh


@dataclass(slots=True)
class Step:
    number: int
    decodes: int = 0
    prefill_tokens: int = 0
    sampled: list[Request] = field(default_factory=list)  # in the order of the result's tokens
    # By index into `sampled`: the position and token of a guess that the sample depends on.
    guesses: dict[int, tuple[int, int]] = field(default_factory=dict)
    drafted: dict[Request, int] = field(default_factory=dict)  # to the first guess's position
    scored: list[Request] = field(default_factory=list)
    cached_tokens: dict[int, int] = field(default_factory=dict)
    leaving: list[Request] = field(default_factory=list)  # to release when this step retires
