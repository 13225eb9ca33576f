"""What lies between a group's scheduler and the mailbox, alone or beside other groups."""

from functools import partial

from msgspec import Struct

from aserve.core.capacity import Capacity
from aserve.core.messages import Abort, Command, Output, Submit, Unload
from aserve.core.placement import Placement
from aserve.core.steps import Vote, Withdrawal
from aserve.loop.mailbox import Mailbox
from aserve.sched.lockstep import LockstepScheduler
from aserve.sched.pooling import PoolingScheduler
from aserve.sched.scheduler import Scheduler


class Leader:
    """Of a replica's only group."""

    def __init__(self, scheduler: Scheduler | PoolingScheduler, mailbox: Mailbox) -> None:
        self.scheduler = scheduler
        self._mailbox = mailbox

    @property
    def waits(self) -> bool:
        """Whether the next step depends on a message from another rank."""
        return self.scheduler.oldest_in_flight is not None

    def awaited(self) -> str:
        """What the scheduler is waiting for, in the words of a stall report."""
        step = self.scheduler.oldest_in_flight
        return "" if step is None else f"wait for the last stage's result of step {step}"

    async def take_all(self) -> list[Struct]:
        """The next messages for the scheduler. Call it only once that has no plan to give."""
        return await self._mailbox.take_all()

    def accept(self, command: Command) -> bool:
        """Do the scheduler's part of a command. False if it has to wait for more steps."""
        assert isinstance(self.scheduler, Scheduler)
        if command.action == "forget prefixes":
            self.scheduler.forget_prefixes()
        return command.action != "settle" or self.scheduler.idle

    def publish(self, outputs: list[Output]) -> None:
        for output in outputs:
            self._mailbox.outbox.put_nowait(output)


class LockstepLeader(Leader):
    """Of one of several groups that share experts. Rank 0 passes the others their requests."""

    scheduler: LockstepScheduler

    def __init__(self, capacity: Capacity, placement: Placement, mailbox: Mailbox) -> None:
        self._group, self._leaders = placement.group, placement.mesh.leaders
        tell = partial(mailbox.send, [rank for rank in self._leaders if rank != placement.rank])
        super().__init__(LockstepScheduler(capacity, placement, tell), mailbox)
        self._published: Output | None = None

    @property
    def waits(self) -> bool:
        return super().waits or bool(self.scheduler.yet_to_vote)

    def awaited(self) -> str:
        if late := ", ".join(str(self._leaders[group]) for group in self.scheduler.yet_to_vote):
            return f"wait for rank {late} to agree on the next step"
        return super().awaited()

    async def take_all(self) -> list[Struct]:
        # A step that one group has launched would hang unless all launch it. So the order to
        # unload takes effect only once every group's last vote is in, and has been acted on.
        if self.scheduler.ended:
            return [Unload()]
        own: list[Struct] = []
        for message in await super().take_all():
            match message:
                case Submit() | Abort() if message.group != self._group:
                    self._mailbox.send_to(self._leaders[message.group], message)
                case Command() if self._group == 0:
                    self._mailbox.send(self._leaders[1:], message)
                    own.append(message)
                case Vote() | Withdrawal():
                    self.scheduler.hear(message)
                case Unload():
                    self.scheduler.withdraw()
                case _:
                    own.append(message)
        return own

    def publish(self, outputs: list[Output]) -> None:
        """Votes and idle steps wake the loop too, and leave nothing new to say."""
        for output in outputs:
            output.group = self._group
            if output != self._published:
                self._mailbox.outbox.put_nowait(output)
                self._published = Output(counters=output.counters, group=self._group)


def make_leader(capacity: Capacity, placement: Placement, mailbox: Mailbox) -> Leader:
    if capacity.pooling:
        return Leader(PoolingScheduler(capacity), mailbox)
    if placement.mesh.dp > 1:
        return LockstepLeader(capacity, placement, mailbox)
    return Leader(Scheduler(capacity, placement.mesh.pp), mailbox)
