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
    from aserve.comm.pump import Pump
    from aserve.pp.stage import Stage

    drive = Pump.drive
    Pump.drive = lambda pump: None if stepping else drive(pump)
    return Stage


if __name__ == "__main__":
    StepLauncher.launch, StepLauncher.result = launch_and_stop_pumping, result_and_pump_again
    main(unpumped_stage)
