"""A rank is four coroutines on one event loop. None of them blocks: that is for the device thread.

    pump_mpi       drives MPI, which fills the mailbox
    run_steps      plans steps on each group's leader, and launches them on every rank
    relay_samples  takes each finished step's sample state from the last stage to the scheduler
    stream_tokens  sends what the scheduler has retired to the frontend

An exception in any of them ends all four and is reported. The frontend then replaces the ranks.
"""

import asyncio
import traceback
from contextlib import closing, suppress
from typing import TYPE_CHECKING, NoReturn

from msgspec.structs import replace

from aserve.core.errors import RequestError, StartupError
from aserve.core.messages import Abort, Command, Failed, Load, Output, Submit, Unload
from aserve.core.steps import StepPlan, StepResult
from aserve.loop.heartbeat import Heartbeat
from aserve.loop.leaders import Leader, make_leader
from aserve.loop.lifecycle import ModelLifecycle
from aserve.loop.mailbox import Mailbox, Unloading
from aserve.loop.steps import LaunchedStep, RankThreads, StepLauncher

if TYPE_CHECKING:
    from aserve.comm.pump import Pump
    from aserve.pp.stage import Stage

Launched = asyncio.Queue[LaunchedStep]


async def run_rank(
    mailbox: Mailbox, threads: RankThreads, imported: "asyncio.Future[type[Stage]]"
) -> None:
    launched = Launched()
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [
                group.create_task(pump_mpi(mailbox.pump)),
                group.create_task(run_steps(mailbox, threads, imported, launched)),
                group.create_task(relay_samples(mailbox, launched)),
                group.create_task(stream_tokens(mailbox)),
            ]
            await mailbox.dismissed.wait()
            for task in tasks:  # the model is not freed: exiting does that, even if a kernel hangs
                task.cancel()
    except BaseExceptionGroup as errors:  # a panic in a Rust library is no `Exception`
        mailbox.send_to_frontend(_describe_failure(mailbox.rank, errors))
    while not launched.empty():
        launched.get_nowait().abandon()


async def pump_mpi(pump: "Pump | None") -> None:
    """Keep calling MPI, whatever the device does. A lone rank has no MPI, and so no pump."""
    if pump is not None:
        with closing(pump):
            while True:
                await pump.wait_for_work()
                pump.transfer()


async def run_steps(
    mailbox: Mailbox,
    threads: RankThreads,
    imported: "asyncio.Future[type[Stage]]",
    launched: Launched,
) -> NoReturn:
    """Serve one model after another."""
    while True:
        model = ModelLifecycle(await mailbox.expect(Load), mailbox, threads)
        async with asyncio.TaskGroup() as group:
            beating = group.create_task(model.heartbeat.run())
            with suppress(Unloading):
                try:
                    launcher, capacity = await model.start(imported)
                except StartupError as refusal:  # it leaves the rank fit for another model
                    mailbox.outbox.put_nowait(Failed(rank=mailbox.rank, reason=str(refusal)))
                    await mailbox.expect(Unload)
                else:
                    if launcher.placement.leads:
                        leader = make_leader(capacity, launcher.placement, mailbox)
                        await _lead(leader, launcher, mailbox, model.heartbeat, launched)
                    else:
                        await _follow(launcher, mailbox, model.heartbeat, launched)
            beating.cancel()
        await model.close(launched)


async def _lead(
    leader: Leader,
    launcher: StepLauncher,
    mailbox: Mailbox,
    heartbeat: Heartbeat,
    launched: Launched,
) -> None:
    scheduler, followers = leader.scheduler, launcher.placement.followers
    heartbeat.watch(leader.awaited)
    outputs: list[Output] = []
    refused: dict[int, str] = {}
    command: Command | None = None  # the frontend sends one at a time
    while True:
        while plan := scheduler.plan():
            launched.put_nowait(launcher.launch(plan))
            if plan.encodings:  # only the first stage has a use for the pixels
                peers = launcher.placement.mesh.tp - 1
                mailbox.send(followers[:peers], plan)
                mailbox.send(followers[peers:], replace(plan, encodings=[]))
            else:
                mailbox.send(followers, plan)
        mailbox.pace.awaits_result = leader.waits
        mailbox.wake_pump()
        if refused or not outputs:
            outputs.append(Output(failed=refused, counters=scheduler.counters()))
        else:
            outputs[-1].counters = scheduler.counters()
        leader.publish(outputs)
        outputs, refused = [], {}
        if command is not None and leader.accept(command):
            mailbox.send(followers, command)
            await _obey(command, launcher, mailbox, launched)
            command = None
        for message in await leader.take_all():  # requests that come together are planned together
            match message:
                case StepResult():
                    outputs.append(scheduler.retire(message))
                case Submit():
                    try:
                        scheduler.submit(message)
                    except RequestError as error:
                        refused[message.id] = str(error)
                case Abort():
                    scheduler.abort(message.id)
                case Command():
                    command = message
                case Unload():
                    mailbox.pace.awaits_result = False
                    return


async def _follow(
    launcher: StepLauncher, mailbox: Mailbox, heartbeat: Heartbeat, launched: Launched
) -> NoReturn:
    heartbeat.watch(lambda: "")
    while True:
        match await mailbox.expect(StepPlan, Command):
            case StepPlan() as plan:
                launched.put_nowait(launcher.launch(plan))
            case Command() as command:
                await _obey(command, launcher, mailbox, launched)


async def _obey(
    command: Command, launcher: StepLauncher, mailbox: Mailbox, launched: Launched
) -> None:
    """Commands travel among the plans, so a group's ranks all obey between the same two steps."""
    mailbox.wake_pump()
    await launched.join()
    mailbox.outbox.put_nowait(await launcher.obey(command))


async def relay_samples(mailbox: Mailbox, launched: Launched) -> NoReturn:
    while True:
        step = await launched.get()
        result = await step.launcher.result(step)
        if step.launcher.placement.reports:
            mailbox.send_to(step.launcher.placement.leader, result)
        mailbox.wake_pump()  # the device may have nothing to do until the next message
        launched.task_done()
        del step  # or the last one would keep its model's process groups open


async def stream_tokens(mailbox: Mailbox) -> NoReturn:
    """Progress and heartbeats take the same queue, which keeps them in order with the tokens."""
    while True:
        mailbox.send_to_frontend(await mailbox.outbox.get())


def _describe_failure(rank: int, error: BaseException) -> Failed:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    reason = f"{type(error).__name__}: {error}"
    return Failed(rank=rank, reason=reason, traceback="".join(traceback.format_exception(error)))
