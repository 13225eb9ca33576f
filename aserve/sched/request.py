"""What the scheduler remembers about a request, and about a step in flight."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from aserve.core.messages import Submit
from aserve.core.steps import PromptScores
from aserve.sched.prefixes import Prefix


class RequestState:
    """Tokens known and tokens planned: every step narrows the gap, and every sample reopens it."""

    __slots__ = (
        "drafter_follows", "drafts", "ended", "id", "image_spans", "images", "last_step", "limit",
        "mask_key", "path", "planned", "prompt_length", "proposed", "reserved", "resume_points",
        "row", "running", "sampling", "scored", "stops", "tokens",
    )  # fmt: skip

    def __init__(self, submit: Submit, max_model_len: int) -> None:
        self.id = submit.id
        self.tokens = submit.tokens  # without those that steps in flight are sampling
        self.prompt_length = submit.prompt_length
        self.sampling = submit.sampling
        self.mask_key = submit.sampling.mask_key
        self.images, self.image_spans = submit.images, submit.image_spans
        self.stops = frozenset(submit.sampling.stop_token_ids)
        self.limit = min(submit.prompt_length + submit.sampling.max_tokens, max_model_len)
        # The first prompt position whose logprob is still owed.
        self.scored = self.prompt_length if submit.sampling.prompt_logprobs is None else 1
        self.drafts: Sequence[int] = ()  # as proposed by the latest step to retire
        self.drafter_follows = False  # whether the drafter's cache has kept up with its reply
        self.proposed = 0  # the drafts that its latest step was told to propose
        self.running = False  # admitted, and neither preempted nor ended since
        self.ended = False
        # A request that stops running keeps its row and pages until `last_step` has retired.
        self.row = -1
        self.path: list[Prefix] = []  # a node for each whole page of `tokens`, made when needed
        # In pages: where a later request is likely to resume. These are the end of the prompt, and
        # the point at which it departs from earlier prompts.
        self.resume_points: tuple[int, ...] = ()
        self.last_step = -1
        # Tokens in the cache once every step in flight has run, if all their drafts are accepted.
        self.planned = 0
        self.reserved = 0  # tokens that its pages have room for

    @property
    def computed(self) -> int:
        """Tokens whose cache entries are final, once no step in flight has any of its prompt."""
        return min(self.planned, len(self.tokens) - 1)

    def unreported(self, scores: PromptScores) -> PromptScores | None:
        """Drop the positions that were reported before a preemption, and count the rest."""
        seen = self.scored - scores.start
        if seen >= len(scores.logprobs):
            return None
        fresh = PromptScores(self.scored, scores.logprobs[seen:], scores.alternatives[seen:])
        self.scored += len(fresh.logprobs)
        return fresh


@dataclass(slots=True)
class StepInFlight:
    number: int
    decodes: int = 0
    prefill_tokens: int = 0
    sampled: list[RequestState] = field(default_factory=list)  # as in the plan
    drafts: dict[RequestState, int] = field(default_factory=dict)  # how many it verifies
    prefill_ends: dict[RequestState, int] = field(default_factory=dict)
    scored: list[RequestState] = field(default_factory=list)
    admitted: list[int] = field(default_factory=list)  # by id, unless they were preempted before
    cached_tokens: dict[int, int] = field(default_factory=dict)
    leaving: list[RequestState] = field(default_factory=list)  # to release when this step retires
