import asyncio
import threading
from types import SimpleNamespace

import pytest

from aserve.comm.pace import EAGER, Pace
from aserve.core.placement import Mesh
from aserve.core.steps import StepPlan, StepResult
from aserve.loop.steps import RankThreads, StepLauncher
from aserve.loop.threads import JobThread
from aserve.pp.timeline import Timeline


def launcher_of(launch, pace, *, rank=0, asynchronous=False):
    runner = SimpleNamespace(executor=SimpleNamespace(launch=launch, asynchronous=asynchronous))
    threads = RankThreads(JobThread("device"), JobThread("waiter"))
    placement = Mesh(pp=3, tp=2).place(rank)
    return StepLauncher(runner, placement, threads, Timeline(False), pace, compiled=False)


@pytest.mark.parametrize(("stage", "period"), [(0, EAGER), (1, 0.001)])
async def test_only_the_first_stage_polls_eagerly_after_a_slow_step(monkeypatch, stage, period):
    now = [0.0]
    for module in ("aserve.loop.steps", "aserve.comm.pace"):
        monkeypatch.setattr(f"{module}.time", SimpleNamespace(monotonic=lambda: now[0]))

    def launch(plan):
        now[0] += 0.02
        return SimpleNamespace(wait=lambda: StepResult(number=plan.number))

    pace = Pace(leader=False)
    launcher = launcher_of(launch, pace, rank=2 * stage + 1)
    await launcher.result(launcher.launch(StepPlan(number=0)))
    assert pace.period() == pytest.approx(period)


async def test_a_launch_does_not_queue_behind_a_wait_for_the_gpu():
    waiting, second_launched = threading.Event(), threading.Event()

    def wait():
        waiting.set()
        return second_launched.wait(30)

    def launch(plan):
        if plan.number == 1:
            second_launched.set()
        return SimpleNamespace(number=plan.number, wait=wait)

    launcher = launcher_of(launch, Pace(leader=True), asynchronous=True)
    first = asyncio.create_task(launcher.result(launcher.launch(StepPlan(number=0))))
    assert await asyncio.to_thread(waiting.wait, 30)
    launcher.launch(StepPlan(number=1))
    assert await first is True
