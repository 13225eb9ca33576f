from types import SimpleNamespace

import pytest

from aserve.comm.pace import EAGER
from aserve.core.placement import Placement
from aserve.core.steps import StepPlan, StepResult
from aserve.loop.device import DeviceThread
from aserve.loop.steps import Follower
from aserve.pp.relay import Relay, Run


class Finished(Exception):
    pass


@pytest.mark.parametrize(("stage", "period"), [(0, EAGER), (1, 0.001)])
async def test_only_the_first_stage_polls_eagerly_after_a_slow_step(monkeypatch, stage, period):
    now = [0.0]
    for module in ("aserve.loop.steps", "aserve.comm.pace"):
        monkeypatch.setattr(f"{module}.time", SimpleNamespace(monotonic=lambda: now[0]))

    def launch(plan):
        now[0] += 0.02
        return StepResult(number=plan.number)

    def wake():
        raise Finished

    placement = Placement(rank=2 * stage + 1, stage=stage, stages=3, layers=range(1), width=2)
    relay = Relay(placement.rank, 6, send=None, wake=wake)
    follower = Follower(SimpleNamespace(placement=placement, launch=launch), DeviceThread(), relay)
    follower.receive(Run(StepPlan(number=0)))
    with pytest.raises(Finished):
        await follower.run()
    assert follower.poll_period() == pytest.approx(period)
