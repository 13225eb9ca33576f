"""A step that has been queued, and the reading of its results."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from aserve.core.steps import Alternatives, PromptScores, StepResult

NO_TOKEN = (
    "No token could be sampled: the request's constraints rule out every one, or the model's "
    "logits overflowed. If its dtype is float16, use bfloat16."
)


class Ranking(NamedTuple):
    """The likeliest tokens at some positions, on their way to the host."""

    logprobs: Tensor
    tokens: Tensor

    def read(self) -> list[Alternatives]:
        lines = zip(self.tokens.tolist(), self.logprobs.tolist(), strict=True)
        return [list(zip(tokens, logprobs, strict=True)) for tokens, logprobs in lines]


class ScoredPiece(NamedTuple):
    start: int
    logprobs: Tensor
    ranking: Ranking


@dataclass(slots=True)
class PendingStep:
    """A piece with k drafts has k + 1 samples. The indices here count samples, accepted or not."""

    number: int
    done: torch.cuda.Event | None = None
    fault: Callable[[], None] | None = None  # raises if a collective of the step gave up
    samples: int = 0
    firsts: Sequence[int] = ()  # each sampled piece's first sample
    picks: Tensor | None = None  # by sample: tokens, the bits of their logprobs, accepted drafts
    proposals: Tensor | None = None  # a line is how many drafts are worth verifying, and the drafts
    proposed: dict[int, int] = field(default_factory=dict)  # by sampled piece: its line
    deferred: set[int] = field(default_factory=set)  # first samples whose masks were not ready
    failures: dict[int, str] = field(default_factory=dict)
    wanted: dict[int, int] = field(default_factory=dict)  # how many alternatives
    ranking: Ranking | None = None  # a line for each of `wanted`
    scored: list[ScoredPiece] = field(default_factory=list)

    def tokens(self, first: int) -> list[int]:
        """Those that the piece with this first sample yielded."""
        self._finish()
        assert self.picks is not None
        tokens, _, accepted = self.picks.numpy()
        return [*map(int, tokens[first : first + accepted[first] + 1])]

    def wait(self) -> StepResult:
        self._finish()
        result = StepResult(number=self.number)
        if self.picks is not None:
            self._read_samples(self.picks.numpy(), result)
        if self.proposals is not None:
            lines = self.proposals.numpy()[[*self.proposed.values()]].tolist()
            own = zip(self.proposed, lines, strict=True)
            result.drafts = {piece: line[1 : 1 + line[0]] for piece, line in own if line[0]}
        result.prompt_scores = [
            PromptScores(piece.start, piece.logprobs.tolist(), piece.ranking.read())
            for piece in self.scored
        ]
        return result

    def _read_samples(self, picks: np.ndarray, result: StepResult) -> None:
        kept: Sequence[int] = self.firsts
        if self.deferred or self.samples > len(self.firsts):
            result.yields = [0 if f in self.deferred else int(picks[2, f]) + 1 for f in self.firsts]
            runs = zip(self.firsts, result.yields, strict=True)
            kept = [first + later for first, count in runs for later in range(count)]
            picks = picks.take(kept, axis=1)
        logprobs = picks[1, : len(kept)].view(np.float32)
        result.tokens, result.logprobs = picks[0, : len(kept)].tolist(), logprobs.tolist()
        void = np.flatnonzero(np.isnan(logprobs)).tolist()
        result.failures = {index: self.failures.get(kept[index], NO_TOKEN) for index in void}
        if self.ranking is None:
            return
        lines = dict(zip(self.wanted, self.ranking.read(), strict=True))
        for index, sample in enumerate(kept):
            if sample in lines:
                result.alternatives[index] = line = lines[sample][: self.wanted[sample]]
                # The sampler sums its softmax in another order. A token must have one logprob.
                result.logprobs[index] = dict(line).get(
                    result.tokens[index], result.logprobs[index]
                )

    def _finish(self) -> None:
        if self.done is not None:
            # On a thread that has chosen no GPU, CUDA would create a context on the first one.
            torch.cuda.set_device(self.done.device)
            self.done.synchronize()
        if self.fault is not None:
            self.fault()
