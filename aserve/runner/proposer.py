"""Proposers make draft tokens on the last stage's device, after the tail has sampled."""

from typing import Protocol

from aserve.core.steps import StepPlan
from aserve.runner.pending import PendingStep
from aserve.runner.shapes import Shape


class Proposer(Protocol):
    def __call__(self, plan: StepPlan, shape: Shape, step: PendingStep) -> None:
        """Write drafts to the token table after each row's newest token.

        Where the scheduler needs them, they also go to `step.proposals`. Nothing here may wait for
        the device.
        """

    def run_dummy_step(self, shape: Shape) -> None:
        """Follow a step of padding with the most work that such a step can cause."""

    def prepare(self, shape: Shape) -> None:
        """Compile the GPU's kernels for what may follow this shape, and capture any graphs."""
