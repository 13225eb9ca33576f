"""What ranks say to each other. All of it goes to or from rank 0, so there is no ring to close."""

from msgspec import Raw, Struct

from aserve.core.messages import Failed, Load, Report, Unload, Unloaded
from aserve.core.steps import StepPlan, StepResult


class Gathered(Struct, tag=True):
    """One rank's part of an all-gather on the way to rank 0, and every part on the way back."""

    parts: dict[int, Raw]


class Exit(Struct, tag=True):
    """From rank 0, the order to exit. To rank 0, the last message that a rank sends."""


BetweenRanks = Load | StepPlan | StepResult | Gathered | Report | Failed | Unload | Unloaded | Exit
