"""Logprobs beyond the sampled token's own. Few requests ask, so these run outside the graphs."""

from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from aserve.core.steps import RowAdmission, StepPlan
from aserve.models.base import Model
from aserve.runner.device import download, upload
from aserve.runner.pending import PendingStep, Ranking, ScoredPiece
from aserve.runner.tables import Tables

SCORED_AT_ONCE = 128  # positions; each takes several floats for every token of the vocabulary


class ExtraLogprobs:
    def __init__(self, model: Model, tables: Tables) -> None:
        self._model = model
        self._tokens = tables.rows.tokens
        self._vocabulary = tables.sampling.vocabulary
        self._asking: dict[int, RowAdmission] = {}  # by row

    def admit(self, admissions: list[RowAdmission]) -> None:
        for admission in admissions:
            self._asking.pop(admission.row, None)
            if admission.sampling.top_logprobs or admission.sampling.prompt_logprobs is not None:
                self._asking[admission.row] = admission

    def wanted(self, plan: StepPlan, step: PendingStep) -> dict[int, int]:
        """How many alternatives to report, for each of the step's samples that needs any."""
        wanted = {}
        for piece, first in zip(plan.sampled, step.firsts, strict=True) if self._asking else ():
            admission = self._asking.get(plan.rows[piece])
            if admission is not None and (count := admission.sampling.top_logprobs):
                samples = plan.counts[piece] if plan.drafts else 1
                wanted.update(dict.fromkeys(range(first, first + samples), count))
        return wanted

    def rank(self, logits: Tensor, wanted: dict[int, int]) -> Ranking:
        chosen = logits.index_select(0, upload(np.array([*wanted]), logits.device))
        best = self._best(chosen.log_softmax(-1, dtype=torch.float32), max(wanted.values()))
        return Ranking(*map(download, best))

    def score_prompts(self, plan: StepPlan, hidden: Tensor, step: PendingStep) -> None:
        firsts = [0, *accumulate(plan.counts)] if plan.scored else []
        for piece in plan.scored:
            row, start = plan.rows[piece], plan.starts[piece] + 1
            admission = self._asking[row]
            count = min(plan.counts[piece], admission.prompt_length - start)
            states = hidden[firsts[piece] :][:count].split(SCORED_AT_ONCE)
            successors = self._tokens[row, start : start + count].split(SCORED_AT_ONCE)
            alternatives = admission.sampling.prompt_logprobs or 0
            parts = [
                self._score(*each, alternatives) for each in zip(states, successors, strict=True)
            ]
            own, *best = (download(torch.cat(column)) for column in zip(*parts, strict=True))
            step.scored.append(ScoredPiece(start, own, Ranking(*best)))

    def _score(self, hidden: Tensor, successors: Tensor, alternatives: int) -> tuple[Tensor, ...]:
        logprobs = self._model.logits(hidden).log_softmax(-1, dtype=torch.float32)
        own = logprobs.gather(1, successors[:, None].long()).squeeze(1)
        return own, *self._best(logprobs, alternatives)

    def _best(self, logprobs: Tensor, count: int) -> tuple[Tensor, Tensor]:
        return logprobs[:, : self._vocabulary].topk(min(count, self._vocabulary))
