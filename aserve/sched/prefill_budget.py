"""How many prompt tokens a step takes."""

from collections.abc import Iterable, Sequence

from aserve.core.capacity import Capacity
from aserve.sched.request import RequestState, StepInFlight


def prefill_budget(
    capacity: Capacity, stages: int, steps: Sequence[StepInFlight], prompts: Iterable[RequestState]
) -> int:
    """For the last of these steps, which has its decodes. The others are in flight."""
    most, decodes = capacity.step_tokens, steps[-1].decodes
    budget = most - decodes
    # In a pipeline, a step also holds up the decodes of the steps around it.
    if (bound := capacity.mixed_step_tokens) and any(step.decodes for step in steps):
        # With very many decodes, prompts still get half of the bound, so that none is starved.
        budget = min(budget, max(bound - decodes, bound // 2))
    if stages == 1:
        return budget
    backlog = sum(step.prefill_tokens for step in steps)
    for request in prompts:
        backlog += len(request.tokens) - (request.planned if request.running else 0)
        if backlog >= most * stages:
            break
    # Even one prompt should fill every stage. But every step reads all the weights, which a very
    # small chunk does not repay.
    return min(budget, max(-(-backlog // stages), most // 8))
