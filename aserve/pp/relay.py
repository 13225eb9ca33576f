"""What ranks say to each other. No send blocks, so no order of messages can close into a ring."""

from msgspec import Raw, Struct

from aserve.core.messages import (
    Abort,
    Command,
    Done,
    Failed,
    Load,
    Output,
    Report,
    Submit,
    Unload,
    Unloaded,
)
from aserve.core.steps import StepPlan, StepResult, Vote, Withdrawal


class Gathered(Struct, tag=True):
    """One rank's part of an all-gather on the way to rank 0, and every part on the way back."""

    parts: dict[int, Raw]


class Arrived(Struct, tag=True):
    """To rank 0, that a rank has come to a barrier. From rank 0, that all have."""


class Exit(Struct, tag=True):
    """From rank 0, the order to exit. To rank 0, the last message that a rank sends."""


WithRankZero = Load | Gathered | Arrived | Report | Failed | Done | Unload | Unloaded | Exit
WithinGroup = StepPlan | StepResult | Command
BetweenLeaders = Submit | Abort | Output | Vote | Withdrawal
BetweenRanks = WithRankZero | WithinGroup | BetweenLeaders
