"""How many prompt tokens a step takes."""

from collections.abc import Iterable

from aserve.core.capacity import Capacity


def prefill_budget(capacity: Capacity, stages: int, decodes: int, backlog: Iterable[int]) -> int:
    """`decodes` are this step's. `backlog` counts the prompt tokens in flight or still to plan."""
    most = capacity.step_tokens
    budget = most - decodes
    if decodes and capacity.mixed_step_tokens:
        # With very many decodes, prompts still get half of the bound, so that none is starved.
        bound = capacity.mixed_step_tokens
        budget = min(budget, max(bound - decodes, bound // 2))
    if stages == 1:
        return budget
    total = 0
    for tokens in backlog:
        total += tokens
        if total >= most * stages:
            break
    # Even one prompt should fill every stage. But every step reads all the weights, which a very
    # small chunk does not repay.
    return min(budget, max(-(-total // stages), most // 8))
