"""A real rank that makes no MPI call while its device has a step: the control for the pump."""

from aserve.loop.main import main
from aserve.loop.steps import StepLauncher

stepping = set()
launch, result = StepLauncher.launch, StepLauncher.result


def launch_and_stop_pumping(launcher, plan):
    stepping.add(step := launch(launcher, plan))
    return step


async def result_and_pump_again(launcher, step):
    outcome = await result(launcher, step)
    stepping.remove(step)
    return outcome


def unpumped_stage():
    from aserve.comm.channel import Channel
    from aserve.comm.pump import Pump
    from aserve.pp.stage import Stage

    probe, transfer = Pump.probe, Pump.transfer
    Pump.probe = lambda pump: bool(stepping) or probe(pump)
    Pump.transfer = lambda pump: None if stepping else transfer(pump)
    arriving = Channel.arriving
    Channel.arriving = lambda channel: not stepping and arriving(channel)
    return Stage


if __name__ == "__main__":
    StepLauncher.launch, StepLauncher.result = launch_and_stop_pumping, result_and_pump_again
    main(unpumped_stage)
