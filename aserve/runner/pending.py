"""A step that has been queued, and the reading of its results."""

from collections.abc import Callable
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
    number: int
    done: torch.cuda.Event | None = None
    fault: Callable[[], None] | None = None  # raises if a collective of the step gave up
    picks: Tensor | None = None  # as the sampling kernel writes them
    samples: int = 0
    wanted: dict[int, int] = field(default_factory=dict)  # alternatives, by sample
    ranking: Ranking | None = None  # a line for each of `wanted`
    scored: list[ScoredPiece] = field(default_factory=list)
    failures: dict[int, str] = field(default_factory=dict)

    def token(self, index: int) -> int:
        self._finish()
        assert self.picks is not None
        return int(self.picks[0, index])

    def wait(self) -> StepResult:
        self._finish()
        result = StepResult(number=self.number)
        if self.picks is not None:
            tokens, bits = self.picks.numpy()[:, : self.samples]
            logprobs = bits.view(np.float32)
            result.tokens = tokens.tolist()
            result.logprobs = logprobs.tolist()
            void = np.flatnonzero(np.isnan(logprobs)).tolist()
            result.failures = dict.fromkeys(void, NO_TOKEN) | self.failures
        if self.ranking is not None:
            lines = zip(self.wanted.items(), self.ranking.read(), strict=True)
            result.alternatives = {index: line[:count] for (index, count), line in lines}
        result.prompt_scores = [
            PromptScores(piece.start, piece.logprobs.tolist(), piece.ranking.read())
            for piece in self.scored
        ]
        return result

    def _finish(self) -> None:
        if self.done is not None:
            self.done.synchronize()
        if self.fault is not None:
            self.fault()
