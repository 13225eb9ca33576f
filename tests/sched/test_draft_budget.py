"""A scheduler against a drafter of known quality: how much it is made to draft."""

import random
from collections import Counter, deque

from aserve.core.capacity import Capacity, DrafterSpec
from aserve.core.messages import Submit
from aserve.core.sampling import Sampling
from aserve.core.steps import StepResult
from aserve.sched.scheduler import Scheduler

CHEAP = DrafterSpec(block=0, pass_cost=0.05, token_cost=0.007)


class Run:
    def __init__(self, drafter=CHEAP):
        sizes = dict(rows=128, step_tokens=512, max_model_len=4096, pages=8192, page_size=16)
        self.scheduler = Scheduler(Capacity(**sizes, asked_drafts=5, drafter=drafter))
        self.rng, self.submitted = random.Random(0), 0

    def serve(self, chance, requests=1, tokens=400):
        return self.serve_masks({None: chance}, requests, tokens)

    def serve_masks(self, chances, requests=1, tokens=400):
        """How many steps proposed each number of drafts. `chances` of acceptance are by grammar."""
        scheduler, pending, proposals, grammars = self.scheduler, deque(), Counter(), {}
        self.verified = {grammar: Counter() for grammar in chances}  # pieces, by their drafts
        for grammar in [*chances] * requests:
            self.submitted += 1
            sampling = Sampling(max_tokens=tokens, grammar=grammar)
            scheduler.submit(Submit(self.submitted, [1], 1, sampling))
        while not scheduler.idle:
            pending.extend(iter(scheduler.plan, None))
            plan = pending.popleft()
            proposals[plan.proposals] += 1
            grammars |= {each.row: each.sampling.grammar for each in plan.admissions}
            yields = []
            for row, count in zip(plan.rows, plan.counts, strict=True):
                self.verified[grammars[row]][count - 1] += 1
                yields.append(self.accept(chances[grammars[row]], count - 1) + 1)
            drafts = {n: [1] * plan.proposals for n, room in enumerate(plan.draft_limits) if room}
            made = dict(tokens=[1] * sum(yields), logprobs=[0.0] * sum(yields))
            scheduler.retire(StepResult(number=plan.number, yields=yields, drafts=drafts, **made))
        return proposals

    def accept(self, chance, drafts):
        return next((n for n in range(drafts) if self.rng.random() >= chance), drafts)


def usual(proposals):
    return proposals.most_common(1)[0][0]


def test_drafts_follow_acceptance_and_cost():
    assert usual(Run().serve(0.9)) == 5
    assert usual(Run().serve(0.3)) in (1, 2)
    assert usual(Run(CHEAP._replace(pass_cost=0.8)).serve(0.5)) is None
    assert usual(Run(CHEAP._replace(verify_cost=0.6)).serve(0.3)) is None
    assert usual(Run(CHEAP._replace(block=5, pass_cost=0.2)).serve(0.7)) == 5


def test_drafts_follow_load():
    drafts = [usual(Run().serve(0.9, requests, 60)) for requests in (8, 16, 32, 64)]
    assert drafts == [5, 3, 1, None]


def test_no_more_drafts_than_the_kernel_compares():
    sizes = dict(rows=128, step_tokens=512, max_model_len=64, pages=8, page_size=16)
    assert Capacity(**sizes, asked_drafts=40).drafts_each(1) == 31


def test_a_drafter_that_is_always_wrong_rests_and_is_tried_again():
    run = Run()
    proposals = sum((run.serve(0.0, tokens=256) for _ in range(16)), Counter())
    assert proposals[None] > 0.95 * proposals.total()
    assert proposals[0] >= 14  # each prompt is followed, so that a prefix hit can be drafted for
    later = [usual(run.serve(0.9)) for _ in range(20)]
    assert later[-1] == 5
    counters = run.scheduler.counters()
    assert 0 < counters.accepted_tokens < counters.drafted_tokens


def test_a_mask_that_rejects_drafts_takes_none_from_other_requests():
    run = Run()
    run.serve_masks({"hard": 0.0, "easy": 0.9, None: 0.9})
    assert usual(run.verified["easy"]) == usual(run.verified[None]) == 5
    assert run.verified["hard"].total() - run.verified["hard"][0] < 40
    run.serve_masks({"another hard one": 0.0}, tokens=60)
    assert usual(run.serve(0.9)) == 5


def test_short_replies_with_one_mask_stop_paying_for_wrong_drafts():
    run = Run()
    proposals = sum((run.serve_masks({"hard": 0.0}, tokens=25) for _ in range(160)), Counter())
    assert proposals[None] > 0.92 * proposals.total()  # each prompt is followed, too
    later = [usual(run.serve_masks({"hard": 0.9})) for _ in range(20)]
    assert later[-1] == 5
