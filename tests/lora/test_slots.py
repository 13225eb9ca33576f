"""More adapters than slots, in the scheduler alone."""

import random
from collections import deque

import pytest

from aserve.core.capacity import Capacity
from aserve.core.messages import Submit
from aserve.core.sampling import Sampling
from aserve.core.steps import StepResult
from aserve.sched.scheduler import Scheduler


class Device:
    """It checks that each piece finds its own adapter in its slot."""

    def __init__(self, slots, stages=1, pages=400):
        sizes = dict(rows=12, step_tokens=32, max_model_len=64, pages=pages, page_size=4)
        self.scheduler = Scheduler(Capacity(adapter_slots=slots, **sizes), stages)
        self.slots, self.rows, self.pending, self.finished = [0] * slots, {}, deque(), []

    def submit(self, id, adapter, tokens=8):
        self.scheduler.submit(Submit(id, [id] * 5, 5, Sampling(max_tokens=tokens, adapter=adapter)))

    def step(self):
        while plan := self.scheduler.plan():
            for admission in plan.admissions:
                self.rows[admission.row] = admission
                if admission.adapter_slot >= 0:
                    self.slots[admission.adapter_slot] = admission.sampling.adapter
            for admission in map(self.rows.get, plan.rows):
                assert [*self.slots, 0][admission.adapter_slot] == admission.sampling.adapter
            self.pending.append(plan)
        plan = self.pending.popleft()
        ones = [1] * len(plan.sampled)
        result = StepResult(number=plan.number, tokens=ones, logprobs=ones)
        self.finished += self.scheduler.retire(result).finished


@pytest.mark.parametrize("seed", range(12))
def test_every_request_runs_with_its_adapter_and_ends(seed):
    rng = random.Random(seed)
    device = Device(rng.randint(1, 4), rng.randint(1, 3), rng.choice([16, 400]))
    aborted = set()
    for id in range(80):
        device.submit(id, rng.randint(0, 6), rng.randint(1, 20))
        if rng.random() < 0.5:
            device.step()
        if rng.random() < 0.1:
            aborted.add(victim := rng.randint(0, id))
            device.scheduler.abort(victim)
    while not device.scheduler.idle:
        device.step()
    assert aborted.union(device.finished) == set(range(80))


def test_a_request_that_waits_for_a_slot_holds_up_no_others_and_is_not_starved():
    device = Device(slots=2)
    for id, adapter, tokens in (0, 1, 30), (1, 2, 30), (2, 2, 30), (3, 3, 2), (4, 0, 2), (5, 2, 2):
        device.submit(id, adapter, tokens)
    for id in range(10, 60):  # both slots' adapters stay in demand
        device.submit(id, 1 + id % 2, 4)
        device.step()
    assert device.finished.index(4) < device.finished.index(5) < device.finished.index(0)
    assert device.finished.index(0) < device.finished.index(3)
