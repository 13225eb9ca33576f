"""How often a rank looks for messages. MPI moves them only while it is being called."""

import logging
import math
import time

log = logging.getLogger(__name__)

EAGER = 0.0001  # while a transfer, or a device with nothing to do, depends on it
RELAXED = 0.002  # while the device thread works: each look takes the GIL from it
UNPROBED = 0.01  # on an idle rank whose probe is disabled

PERIOD_VARIABLE = "ASERVE_MPI_PROGRESS_POLL_MS"
_DEFAULT_MS, _SHORTEST_MS, _LONGEST_MS = 5.0, 0.5, 1000.0


class Pace:
    """What the rank's coroutines are waiting for, and so how long the pump may sleep."""

    def __init__(self, *, leader: bool) -> None:
        self.busy = 0  # start-ups and steps that the device has yet to finish
        self.awaits_result = False  # a leader waits for other ranks to finish or agree on a step
        self.plan_likely_since = -math.inf  # when a follower last had reason to expect a plan
        self.sole_leader = leader  # then no other rank can start a step

    def period(self) -> float:
        if self.busy:
            return RELAXED
        if self.awaits_result:
            return EAGER
        return math.inf if self.sole_leader else backing_off(self.plan_likely_since)


def backing_off(since: float) -> float:
    """Eager at first, then a twentieth of the wait so far, which adds at most that much to it."""
    return max(EAGER, (time.monotonic() - since) / 20)


def probe_period(written: str | None) -> float | None:
    """Seconds between the idle probes, or None for no probes."""
    if written is None or not written.strip():
        return _DEFAULT_MS / 1000
    try:
        wanted = float(written)
    except ValueError:
        wanted = math.nan
    if not math.isfinite(wanted):
        log.error("%s=%r is not a finite number; using %g.", PERIOD_VARIABLE, written, _DEFAULT_MS)
        return _DEFAULT_MS / 1000
    if wanted <= 0:
        log.error("%s=%r disables the idle probe.", PERIOD_VARIABLE, written)
        return None
    clamped = min(max(wanted, _SHORTEST_MS), _LONGEST_MS)
    if clamped != wanted:
        log.error("%s=%r is out of range; using %g.", PERIOD_VARIABLE, written, clamped)
    return clamped / 1000
