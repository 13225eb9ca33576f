"""The scheduler of a data-parallel group that shares its experts, and so must step with the others.

Each group votes once on each step: with the size of its batch, or that it is idle. A step runs when
all votes are in. A group votes idle only in answer to another's batch, so with no requests nobody
votes. Votes on a step are cast while earlier steps run, which keeps them off the critical path.
"""

from collections import deque
from collections.abc import Callable

from msgspec.structs import replace

from aserve.core.capacity import Capacity
from aserve.core.messages import Output
from aserve.core.placement import Placement
from aserve.core.steps import StepPlan, StepResult, Vote, Withdrawal
from aserve.sched.scheduler import Scheduler


class LockstepScheduler(Scheduler):
    """Its plans are numbered as all groups' steps are, which counts the idle ones too."""

    def __init__(
        self, capacity: Capacity, placement: Placement, tell: Callable[[Vote | Withdrawal], None]
    ) -> None:
        """What is passed to `tell` must reach `hear` of every other group, in order."""
        super().__init__(capacity, placement.mesh.pp)
        self._group, self._tell = placement.group, tell
        self._votes = [deque[Vote]() for _ in range(placement.mesh.dp)]  # on steps yet to launch
        self._proposed: deque[StepPlan | None] = deque()  # behind this group's votes among those
        self._launched: deque[int | None] = deque()  # by step in flight: its number as a batch
        self._steps_retired = 0
        self._withdrawn: set[int] = set()

    @property
    def oldest_in_flight(self) -> int | None:
        return self._steps_retired if self._launched else None

    @property
    def yet_to_vote(self) -> list[int]:
        """The groups that this one waits for, if it has voted and has nothing in flight."""
        waits = self._proposed and not self._launched
        return [group for group, votes in enumerate(self._votes) if waits and not votes]

    @property
    def ended(self) -> bool:
        """Whether this group has launched every step that any group ever will."""
        return len(self._withdrawn) == len(self._votes) and not all(self._votes)

    def hear(self, message: Vote | Withdrawal) -> None:
        if isinstance(message, Vote):
            self._votes[message.group].append(message)
        else:
            self._withdrawn.add(message.group)
            self.withdraw()

    def withdraw(self) -> None:
        """Vote no more. The other groups do the same when they hear of it."""
        if self._group not in self._withdrawn:
            self._withdrawn.add(self._group)
            self._tell(Withdrawal(self._group))

    def plan(self) -> StepPlan | None:
        """The next step on which all groups have voted. It has no pieces if this group is idle."""
        while self._vote():
            pass
        if not all(self._votes):
            return None
        sizes = [size for votes in self._votes if (size := votes.popleft().size)]
        number, batch = self._steps_retired + len(self._launched), self._proposed.popleft()
        self._launched.append(None if batch is None else batch.number)
        return replace(batch or StepPlan(number=0), number=number, group_sizes=sizes)

    def retire(self, result: StepResult) -> Output:
        assert result.number == self._steps_retired, "steps retire in order"
        self._steps_retired += 1
        if (number := self._launched.popleft()) is None:
            return Output(counters=self.counters())
        return super().retire(replace(result, number=number))

    def _vote(self) -> bool:
        """Vote on one more step, if it is time to."""
        ahead = len(self._proposed)
        if self._withdrawn or ahead + len(self._launched) > self._stages:
            return False
        batch = super().plan()
        if batch is None and not self._may_vote_idle(ahead):
            return False
        vote = Vote(self._group, None if batch is None else batch.size, self._steps_retired)
        self._proposed.append(batch)
        self._votes[self._group].append(vote)
        self._tell(vote)
        return True

    def _may_vote_idle(self, ahead: int) -> bool:
        """Only after retiring as much as a group with a batch had, since that may yield one here.

        Otherwise the groups of a pipeline, whose results come at slightly different times, would
        fall into taking turns.
        """
        cast = [votes[ahead] for votes in self._votes if len(votes) > ahead]
        return any(vote.size and vote.retired <= self._steps_retired for vote in cast)
