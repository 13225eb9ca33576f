"""The scheduler's part in speculative decoding: how many drafts are proposed, and verified.

The last stage proposes drafts and accepts them, on the device. The scheduler only widens a decode's
piece, and reserves pages for the case that every draft is accepted.

A drafter does not see token masks, so its acceptance rate depends on a request's mask. Each mask
therefore has a budget of its own, and the requests that have none share another.
"""

from functools import lru_cache

from aserve.core.capacity import Capacity
from aserve.core.steps import StepPlan, StepResult
from aserve.sched.draft_budget import DraftBudget
from aserve.sched.kv_cache import KVCacheManager
from aserve.sched.request import StepInFlight

_BUDGETS_KEPT = 256  # they outlast requests, or short replies would end before theirs was learned


class Speculation:
    def __init__(self, capacity: Capacity, cache: KVCacheManager, *, overlaps: bool) -> None:
        self.drafted = self.accepted = 0  # tokens
        self._capacity, self._cache, self._overlaps = capacity, cache, overlaps
        self._budget_for = lru_cache(_BUDGETS_KEPT)(self._new_budget)
        self._seen_drafts = False

    def plan(self, plan: StepPlan, step: StepInFlight, running: int, *, backlog: bool) -> None:
        """`backlog` says that prompts are waiting, which have more use for a step's room."""
        if not backlog and not step.prefill_ends:
            self._verify(plan, step, running)
        if self._capacity.drafter:
            self._propose(plan, step, 0 if backlog else running)

    def retire(self, step: StepInFlight, result: StepResult) -> None:
        self._seen_drafts |= bool(result.drafts or step.drafts)
        if not self._seen_drafts:  # without speculation, no step pays for a walk over its requests
            return
        for index, request in enumerate(step.sampled):
            request.drafts = result.drafts.get(index, ())
            # A deferred piece yields nothing, which says nothing about its drafts.
            if step.drafts and (drafted := step.drafts.get(request)) and result.yields[index]:
                accepted = result.yields[index] - 1
                self.drafted += drafted
                self.accepted += accepted
                if self._capacity.drafter:
                    self._budget_for(request.mask_key).observe(drafted, accepted)

    def _new_budget(self, mask_key: int | None) -> DraftBudget:
        assert self._capacity.drafter is not None
        return DraftBudget(self._capacity.drafter)

    def _verify(self, plan: StepPlan, step: StepInFlight, running: int) -> None:
        """Widen a step that has only decodes.

        With one stage, the step ahead of this one has not retired, and will propose anew. This step
        then verifies those newer drafts. Older n-grams only tell the host how many to expect.
        """
        each = self._capacity.drafts_each(step.decodes)
        for piece, request in enumerate(step.sampled if each else ()):
            expected = len(request.drafts)
            if self._capacity.drafter:
                expected = request.proposed if self._overlaps else min(expected, request.proposed)
            if not expected:
                continue
            end = min(request.planned + min(expected, each), request.limit - 1)
            if count := self._cache.reserve(request, end, running, plan) - request.planned:
                step.drafts[request] = count
                request.planned += count
                plan.counts[piece] += count
                plan.drafts += count

    def _propose(self, plan: StepPlan, step: StepInFlight, load: int) -> None:
        """Tell the drafter what to do after this step. `load` is 0 if it is not to draft."""
        keys = {None, *(each.mask_key for each in step.sampled)}
        budgets = {key: self._budget_for(key) for key in keys}
        resting = {key for key, budget in budgets.items() if budget.rests()}
        crowded = not self._capacity.drafts_each(max(load, len(step.sampled), 1))
        for request in step.prefill_ends:
            request.drafter_follows = True
        # The drafter follows every prompt, since later requests may reuse its pages.
        wanted = bool(step.prefill_ends)
        for request in step.sampled:
            request.proposed = 0
            request.drafter_follows &= request.mask_key not in resting and not crowded
            wanted |= request.drafter_follows
        if not wanted:
            return
        followed = [each for each in step.sampled if each.drafter_follows and load]
        batch = len(step.sampled)
        most, keys = self._capacity.drafts_each(batch), {each.mask_key for each in followed}
        counts = {key: budgets[key].choose(batch, most) for key in keys}
        # The drafter makes equally many for all, and each request verifies its own number of them.
        plan.proposals = max(counts.values(), default=0)
        for request in followed:
            if count := counts[request.mask_key]:
                end = min(request.planned + max(count + 1, budgets[None].block), request.limit)
                self._cache.reserve(request, end, load, plan)
                request.proposed = count
        if plan.proposals:
            plan.draft_limits = [
                min(each.reserved, each.limit) if each.proposed else 0 for each in step.sampled
            ]
