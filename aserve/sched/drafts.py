"""The scheduler's part in speculative decoding: how many drafts each decode verifies.

The last stage proposes drafts and accepts them, on the device. The scheduler only widens a decode's
piece, and reserves pages for the case that every draft is accepted.
"""

from aserve.core.capacity import Capacity
from aserve.core.steps import StepPlan
from aserve.sched.kv_cache import KVCacheManager
from aserve.sched.request import StepInFlight


def add_drafts(
    plan: StepPlan, step: StepInFlight, cache: KVCacheManager, capacity: Capacity, running: int
) -> None:
    """Widen a step that has only decodes.

    With one stage, the step ahead of this one has not retired, and will propose anew. This step
    then verifies those newer drafts, and the host's older ones only tell it how many to expect.
    """
    each = min((capacity.verify_tokens - step.decodes) // step.decodes, capacity.most_drafts)
    for piece, request in enumerate(step.sampled if each > 0 else ()):
        # Penalties and masks make each token depend on the one that was sampled before it.
        if not request.drafts or request.sampling.penalized or request.sampling.masked:
            continue
        end = min(request.planned + min(len(request.drafts), each), request.limit - 1)
        if count := cache.reserve(request, end, running, plan) - request.planned:
            step.drafts[request] = count
            request.planned += count
            plan.counts[piece] += count
            plan.drafts += count
