"""The executor of a data-parallel group that shares its experts, and so steps with the others."""

from collections.abc import Callable
from typing import Any

import torch

from aserve.core.steps import StepPlan
from aserve.moe.block import MoEBlock
from aserve.runner.executor import Executor
from aserve.runner.pending import PendingStep
from aserve.runner.shapes import Shape

_IDLE = "idle"  # the key of the graph that only serves other groups' tokens


class LockstepExecutor(Executor):
    """How a step runs depends on whether the dispatch needs equally many rows from all ranks.

    If it does, all groups replay the same graph, as NCCL requires: the least that holds each one's
    batch. Otherwise each group runs its own shape, and an idle one runs nothing but its experts.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._blocks = [*self._sharded.model.find(MoEBlock)]  # a stage may have none
        self._dispatch = self._blocks[0].dispatch if self._blocks else None
        self._places = None
        if self._dispatch is not None and self._shapes.padded:
            self._places = torch.arange(self._shapes.tokens.largest, device=self._experts.device)
            self._dispatch.padding = torch.zeros_like(self._places, dtype=torch.bool)

    @torch.no_grad()
    def prepare_shapes(self, progress: Callable[[str, int, int], None]) -> None:
        super().prepare_shapes(progress)
        if self.graphs is not None and self._dispatch and not self._dispatch.equal_slices:
            self.graphs.capture(_IDLE, self._serve_peers)

    def _run(self, plan: StepPlan, step: PendingStep) -> None:
        shapes, dispatch = self._shapes, self._dispatch
        if dispatch is not None and self._places is not None:
            torch.ge(self._places, sum(plan.counts), out=dispatch.padding)
        if dispatch is None or not dispatch.equal_slices:
            if plan.rows:
                super()._run(plan, step)
            elif dispatch is not None and self.graphs is not None:
                self.graphs.replay(_IDLE)
            else:
                self._serve_peers()
        elif self.graphs is not None and (common := shapes.common(plan.group_sizes)):
            self._replay(common, plan, step)
        else:  # with no graph in common, only the dispatch pads
            dispatch.least_tokens = max(shapes.fit(size).tokens for size in plan.group_sizes)
            if plan.rows:
                self._run_as(shapes.of(plan), plan, step, eager=True)
            else:
                self._serve_peers()

    def _replay(self, shape: Shape, plan: StepPlan, step: PendingStep) -> None:
        if plan.rows:
            self._run_as(shape, plan, step)
        else:
            self._forward(self._pad(shape), every_token=False)

    def _serve_peers(self) -> None:
        for block in self._blocks:
            block.serve_peers()

    def _watch(self) -> Callable[[], None]:
        checks = [super()._watch(), self._dispatch.watch() if self._dispatch else None]

        def check_both() -> None:
            for check in filter(None, checks):
                check()

        return check_both
