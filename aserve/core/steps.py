"""What the scheduler and the runners say to each other: plans one way, results the other.

A *row* is a running request's line in the device tables. A *page* is a run of cache slots, one
slot a token. A *piece* is the consecutive tokens of one request that a step computes.
"""

from msgspec import Struct

from aserve.core.sampling import Sampling

Alternatives = list[tuple[int, float]]  # (token, logprob), likeliest first


class Capacity(Struct, frozen=True, kw_only=True):
    """The limits that every rank and the scheduler share."""

    rows: int
    step_tokens: int
    max_model_len: int  # never more than `pages * page_size`
    pages: int
    page_size: int


class Admission(Struct, array_like=True):
    """A request takes a row: for the first time, or again after it was preempted."""

    row: int
    tokens: list[int]  # the prompt, then whatever has been generated
    prompt_length: int
    sampling: Sampling


class StepPlan(Struct, kw_only=True):
    """Changes to the device tables, then the pieces to compute. Ranks run plans in order."""

    number: int
    admissions: list[Admission] = []
    page_writes: list[tuple[int, int, int]] = []  # (row, index among the row's pages, page)
    # (row, position, token). A rank that samples writes its own table, so one stage needs none.
    token_writes: list[tuple[int, int, int]] = []
    # One entry a piece. Pieces of one token come first, where the decode kernel takes them.
    rows: list[int] = []
    starts: list[int] = []
    counts: list[int] = []
    sampled: list[int] = []  # the pieces after whose last token the next one is sampled
    scored: list[int] = []  # the pieces whose prompt logprobs are wanted


class PromptScores(Struct, array_like=True):
    """Logprobs of consecutive prompt tokens, each given the tokens before it."""

    start: int  # the first one's position: its piece's start plus one
    logprobs: list[float]  # ends with the piece's successor, or the prompt's last token
    alternatives: list[Alternatives]  # one entry a logprob


class StepResult(Struct, kw_only=True):
    """The sample state of a step. Stages before the last give an empty one."""

    number: int
    tokens: list[int] = []  # one for each entry of the plan's `sampled`
    logprobs: list[float] = []  # the model's own: before penalties, temperature and filters
    alternatives: dict[int, Alternatives] = {}  # by index into `tokens`, where asked for
    prompt_scores: list[PromptScores] = []  # one for each entry of the plan's `scored`
    failures: dict[int, str] = {}  # by index into `tokens`: why that token is void
