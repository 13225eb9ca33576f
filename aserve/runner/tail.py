"""The last stage's tail: LM head, sampling, and the acceptance of drafts.

It advances each row's length and token table on the device, so the next step can be queued before
the host has seen any of this.
"""

from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from aserve.core.steps import RowAdmission, StepPlan
from aserve.kernels.suite import Kernels
from aserve.models.base import Model
from aserve.runner.device import download
from aserve.runner.graphs import Graphs
from aserve.runner.inputs import StepInputs
from aserve.runner.logprobs import ExtraLogprobs
from aserve.runner.masks import TokenMasks
from aserve.runner.pending import PendingStep
from aserve.runner.shapes import Shapes
from aserve.runner.tables import Tables


class SamplingTail:
    def __init__(
        self,
        model: Model,
        kernels: Kernels,
        hidden: Tensor,
        tables: Tables,
        inputs: StepInputs,
        masks: TokenMasks,
        shapes: Shapes,
        graphs: Graphs | None,
    ) -> None:
        self._model = model
        self._kernels = kernels
        self._hidden = hidden
        self._tables = tables
        self._inputs = inputs
        self._masks = masks
        self._shapes = shapes
        self._graphs = graphs
        self._logprobs = ExtraLogprobs(model, tables)
        self._picks = hidden.new_zeros(3, shapes.samples.largest, dtype=torch.int32)
        # By sample. At each piece's first, `accepted` says how many of its drafts were right.
        self.tokens, _, self.accepted = self._picks

    def admit(self, admissions: list[RowAdmission]) -> None:
        self._masks.admit(admissions)
        self._logprobs.admit(admissions)

    def prepare(self, plan: StepPlan) -> None:
        """Call this between writing the step's inputs and queuing its forward pass."""
        if self._masks.need_drafts(plan):
            self._masks.fetch_drafts(self._inputs.look_up_ids(sum(plan.counts)))

    def __call__(self, plan: StepPlan, step: PendingStep) -> None:
        self._logprobs.score_prompts(plan, self._hidden, step)
        if not plan.sampled:
            return
        step.samples = len(plan.sampled) + plan.drafts
        step.firsts = [0, *accumulate(plan.counts[:-1])] if plan.drafts else range(step.samples)
        count = self._shapes.samples.fit(step.samples)
        self._masks.write(plan, step)
        if wanted := self._logprobs.wanted(plan, step):  # logits do not outlive a graph
            step.ranking = self._logprobs.rank(self.run_eagerly(count), wanted)
            step.wanted = wanted
        elif self._graphs is None:
            self.run_eagerly(count)
        else:
            self._graphs.replay(count)
        step.picks = download(self._picks)

    def capture(self, count: int) -> None:
        assert self._graphs is not None
        self._graphs.capture(count, partial(self.run_eagerly, count))

    def run_eagerly(self, count: int) -> Tensor:
        """Returns the logits."""
        kernels, tables, picks = self._kernels, self._tables, self._picks
        samples = self._inputs.samples(count)
        logits = self._model.logits(self._hidden.index_select(0, samples.tokens))
        kernels.sample(logits, samples.rows, samples.positions, tables.sampling, picks, None)
        kernels.accept_drafts(samples, self._inputs.ids, picks, tables.rows, tables.sampling)
        return logits
