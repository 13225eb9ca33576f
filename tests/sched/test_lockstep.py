"""Groups that share experts agree on their steps, in whatever order messages and results come."""

import random
from collections import defaultdict, deque

import pytest

from aserve.core.capacity import Capacity
from aserve.core.messages import Submit
from aserve.core.placement import Mesh
from aserve.core.sampling import Sampling
from aserve.sched.lockstep import LockstepScheduler
from tests.sched.test_simulation import Device, expected_reply

CAPACITY = Capacity(rows=4, step_tokens=16, max_model_len=64, pages=24, page_size=4)


class Groups:
    def __init__(self, dp, stages, seed):
        self.rng, mesh = random.Random(seed), Mesh(dp=dp, pp=stages, ep=dp)
        self.wires = {(a, b): deque() for a in range(dp) for b in range(dp) if a != b}
        self.schedulers = [
            LockstepScheduler(CAPACITY, mesh.place(rank), self.sender(group))
            for group, rank in enumerate(mesh.leaders)
        ]
        self.devices = [Device(CAPACITY, stages, self.rng) for _ in range(dp)]
        self.plans, self.retired = [[] for _ in range(dp)], [0] * dp
        self.asked, self.replies = [], defaultdict(list)

    def sender(self, group):
        return lambda said: [wire.append(said) for (a, _), wire in self.wires.items() if a == group]

    def submit(self, group, length, count):
        prompt = self.rng.choices(range(2), k=length)
        sampling = Sampling(max_tokens=count, seed=len(self.asked))
        self.asked.append(Submit(len(self.asked), prompt, length, sampling, group))
        self.schedulers[group].submit(self.asked[-1])

    def advance(self):
        """Deliver one message, or finish one group's oldest step. False if nothing can happen."""
        for scheduler, plans in zip(self.schedulers, self.plans, strict=True):
            plans += iter(scheduler.plan, None)
        everywhere = min(map(len, self.plans))  # a step blocks until all groups have launched it
        events = [pair for pair, wire in self.wires.items() if wire]
        events += [group for group, done in enumerate(self.retired) if done < everywhere]
        if not events:
            return False
        if isinstance(event := self.rng.choice(events), tuple):
            self.schedulers[event[1]].hear(self.wires[event].popleft())
            return True
        plan = self.plans[event][self.retired[event]]
        output = self.schedulers[event].retire(self.devices[event].run(plan))
        self.retired[event] += 1
        for id, token in zip(output.ids, output.tokens, strict=True):
            self.replies[id].append(token)
        return True

    def finish(self):
        while self.advance():
            pass
        for number, step in enumerate(zip(*self.plans, strict=True)):
            sizes = [plan.size for plan in step if plan.rows]
            assert sizes and all((p.number, p.group_sizes) == (number, sizes) for p in step)


@pytest.mark.parametrize(("dp", "stages"), [(2, 1), (4, 1), (2, 3), (3, 2)])
def test_all_groups_run_the_same_steps_and_then_stop(dp, stages):
    for seed in range(20):
        groups = Groups(dp, stages, seed)
        rng = groups.rng
        for _ in range(12):
            groups.submit(min(rng.choices(range(dp), k=2)), rng.randint(1, 40), rng.randint(1, 20))
            for _ in range(rng.randrange(40)):
                groups.advance()
        groups.finish()
        for submit in groups.asked:
            assert groups.replies[submit.id] == expected_reply(submit, CAPACITY.max_model_len)[0]


def test_closing_leaves_no_step_that_only_some_groups_launched():
    for seed in range(100):
        groups = Groups(3, 1 + seed % 2, seed)
        for group in range(2):
            groups.submit(group, 5, 50)
        for _ in range(seed):
            groups.advance()
        groups.schedulers[0].withdraw()
        ended = {}
        while groups.advance():
            for group, scheduler in enumerate(groups.schedulers):
                if scheduler.ended:
                    ended.setdefault(group, len(groups.plans[group]))
        groups.finish()
        assert all(scheduler.ended for scheduler in groups.schedulers)
        assert set(ended.values()) <= {len(groups.plans[0])}


def test_the_next_step_is_agreed_on_while_this_one_runs():
    first, second = (groups := Groups(2, 1, 0)).schedulers
    groups.submit(0, 3, 9)
    assert first.plan() is None and first.yet_to_vote == [1]
    for vote in groups.wires[0, 1]:
        second.hear(vote)
    assert [plan.rows for plan in iter(second.plan, None)] == [[], []]
    for vote in groups.wires[1, 0]:
        first.hear(vote)
    assert [plan.counts for plan in iter(first.plan, None)] == [[3], [1]]


def test_the_groups_of_a_pipeline_do_not_take_turns():
    for seed in range(10):
        groups = Groups(2, 2, seed)
        for group, device in enumerate(groups.devices):
            device.rng = None  # no drafts, so that both need as many steps
            groups.submit(group, 1, 30)
        groups.finish()
        assert len(groups.plans[0]) == 30
