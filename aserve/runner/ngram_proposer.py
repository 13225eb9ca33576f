"""Drafts from the request's own text: what followed the last time that it said the same thing."""

import numpy as np
from torch import Tensor

from aserve.core.capacity import LONGEST_DRAFT
from aserve.core.steps import StepPlan
from aserve.kernels.drafts.reference import NGRAM_STATE
from aserve.kernels.step_layout.reference import RowTables
from aserve.kernels.suite import Kernels
from aserve.runner.device import download, upload
from aserve.runner.inputs import StepInputs
from aserve.runner.pending import PendingStep
from aserve.runner.shapes import Shape, Shapes


class NgramProposer:
    def __init__(
        self,
        kernels: Kernels,
        tables: RowTables,
        inputs: StepInputs,
        accepted: Tensor,
        shapes: Shapes,
    ) -> None:
        self._propose_ngrams = kernels.propose_ngrams
        self._tables, self._inputs, self._accepted, self._shapes = tables, inputs, accepted, shapes
        self._state = tables.tokens.new_zeros(len(tables.tokens), NGRAM_STATE)
        self._proposals = tables.tokens.new_zeros(shapes.most_verified, 1 + LONGEST_DRAFT)

    def __call__(self, plan: StepPlan, shape: Shape, step: PendingStep) -> None:
        if plan.admissions:  # forget the requests that had these rows
            rows = np.array([admission.row for admission in plan.admissions])
            self._state.index_fill_(0, upload(rows, self._state.device), 0)
        count = self._shapes.samples.fit(step.samples)
        if 0 < count <= self._shapes.most_verified:  # a larger batch leaves no room for drafts
            self._propose(count)
            step.proposals = download(self._proposals[:count])
            step.proposed = dict(enumerate(step.firsts))

    def run_dummy_step(self, shape: Shape) -> None:
        self._propose(1)

    def prepare(self, shape: Shape) -> None:
        if shape.kind == "decode" and shape.tokens <= self._shapes.most_verified:
            self._propose(shape.tokens)

    def _propose(self, count: int) -> None:
        samples = self._inputs.samples(count)
        self._propose_ngrams(samples, self._accepted, self._tables, self._state, self._proposals)
