"""What the scheduler and the runners say to each other: plans one way, results the other.

A *row* is a running request's row in the device tables. A *page* is a run of cache slots, one
slot a token. A *piece* is the consecutive tokens of one request that a step computes.
"""

from typing import Literal, NamedTuple

from msgspec import Struct

from aserve.core.images import Encoding, ImageSpan
from aserve.core.sampling import Sampling

Alternatives = list[tuple[int, float]]  # (token, logprob), likeliest first
StepKind = Literal["decode", "verify", "prefill"]  # the last two may hold plain decodes as well


class StepSize(NamedTuple):
    tokens: int
    kind: StepKind


class RowAdmission(Struct, array_like=True):
    """A request takes a row: for the first time, or again after it was preempted."""

    row: int
    tokens: list[int]  # the prompt, then whatever has been generated
    prompt_length: int
    sampling: Sampling
    adapter_slot: int = -1  # the place on the device for its adapter, if it has one
    image_spans: list[ImageSpan] = []


class StepPlan(Struct, tag=True, kw_only=True):
    """Changes to the device tables, then the pieces to compute. Ranks run plans in order."""

    number: int
    admissions: list[RowAdmission] = []
    page_writes: list[tuple[int, int, int, int]] = []  # (row, cache group, index in the row, page)
    # The last stage writes samples and drafts into its own table and advances its own lengths. So
    # decodes need these two only in a pipeline, whose other stages learn the outcome this way.
    token_writes: list[tuple[int, int, int]] = []  # (row, position, token)
    length_writes: list[tuple[int, int]] = []  # (row, tokens in the cache)
    # For each admission to a recurrent model: (row, the slot of its snapshot or 0, prefix length).
    state_restores: list[tuple[int, int, int]] = []
    # One entry a piece: first the decodes, then prefills of one token, then longer prefills.
    rows: list[int] = []
    # A piece starts at its row's length on the device. This is an upper bound of that: exact
    # unless a step that is still in flight rejects drafts or defers its sample.
    starts: list[int] = []
    counts: list[int] = []  # for a decode, one more than its drafts
    drafts: int = 0  # in the whole step. A step with drafts has no prefills
    sampled: list[int] = []  # the pieces that yield tokens
    scored: list[int] = []  # the pieces whose prompt logprobs are wanted
    # For a drafter: the drafts to propose for each request after this step. With 0 it only keeps
    # its cache up to date, and with None it does not run.
    proposals: int | None = None
    draft_limits: list[int] = []  # by `sampled` piece: the positions with room, or 0 for no drafts
    # Where data-parallel groups share experts: the size of each group's part of this step, except
    # for idle groups. An idle group's plan has nothing else.
    group_sizes: list[StepSize] = []
    # The first stage's work on images, which comes before the pieces. A step may have no other.
    encodings: list[Encoding] = []
    evicted_images: list[str] = []  # by digest: the embeddings to drop after the step
    has_images: bool = False  # whether a piece begins before the end of its request's last image

    @property
    def size(self) -> StepSize:
        tokens = sum(self.counts)
        if self.drafts:
            return StepSize(tokens, "verify")
        plain = tokens == len(self.counts) and not self.has_images
        return StepSize(max(tokens, 1), "decode" if plain else "prefill")


class Vote(Struct, tag=True):
    """To the other groups: this one's part in the first step on which it had yet to vote."""

    group: int
    size: StepSize | None  # none if the group is idle
    retired: int  # the steps that it had retired when it voted


class Withdrawal(Struct, tag=True):
    """A group votes no more, because the model is closing."""

    group: int


class PromptScores(Struct, array_like=True):
    """Logprobs of consecutive prompt tokens, each given the tokens before it."""

    start: int  # the first one's position: its piece's start plus one
    logprobs: list[float]  # ends with the piece's successor, or the prompt's last token
    alternatives: list[Alternatives]  # one entry a logprob


class StepResult(Struct, tag=True, kw_only=True):
    """The sample state of a step. Stages before the last give an empty one."""

    number: int
    tokens: list[int] = []  # those that the plan's `sampled` pieces yielded, in order
    # How many each of those pieces yielded, or nothing if each yielded one. It is more after
    # accepted drafts, and 0 where a grammar's mask was not ready, which defers the sample.
    yields: list[int] = []
    drafts: dict[int, list[int]] = {}  # proposed for the next step, by index into `sampled`
    logprobs: list[float] = []  # the model's own: before penalties, temperature and filters
    alternatives: dict[int, Alternatives] = {}  # by index into `tokens`, where asked for
    prompt_scores: list[PromptScores] = []  # one for each entry of the plan's `scored`
    failures: dict[int, str] = {}  # by index into `tokens`: why that token is void
