"""Run one check on every rank, and tell the doctor what they found."""

import sys
import time
from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING

from msgspec import Struct, structs

from aserve.core.findings import Begun, Finding, Trouble, failure

if TYPE_CHECKING:
    from mpi4py import MPI

_LONELY_SECONDS = 5.0
_LONGEST_ERROR = 400


class Examiner:
    def __init__(self, world: "MPI.Comm | None", tell: Callable[[Struct], None]) -> None:
        self.world, self._tell = world, tell
        self.rank = world.Get_rank() if world else 0

    def run(self, name: str, check: Callable[[], str], *, timed: bool = False) -> bool:
        """Whether it was ok on all ranks. Of a `timed` check's figures, rank 0's are reported."""
        self._tell(Begun(name))
        found = self._gather(_attempt(name, check))
        passed = all(each.verdict == "ok" for each in found)
        finders = defaultdict(list)
        for rank, finding in enumerate(found[:1] if timed and passed else found):
            finders[finding].append(rank)
        for finding, ranks in finders.items():
            if passed or finding.verdict != "ok":
                self._tell(structs.replace(finding, ranks=tuple(ranks * (len(finders) > 1))))
        return passed

    def _gather(self, own: Finding) -> list[Finding]:
        if self.world is None:
            return [own]
        arrived, deadline = self.world.Ibarrier(), time.monotonic() + _LONELY_SECONDS
        while not arrived.Test():  # a blocking call would spin, and slow the ranks that still work
            if own.verdict == "FAIL" and time.monotonic() > deadline:
                # The others may wait for this rank in a collective, and then never report.
                print(f"Rank {self.rank} failed in {own.check}: {own.detail}", file=sys.stderr)
                deadline = float("inf")
            time.sleep(0.002)
        return self.world.allgather(own)


def _attempt(name: str, check: Callable[[], str]) -> Finding:
    try:
        return Finding(name, "ok", check())
    except Trouble as trouble:
        if trouble.verdict == "FAIL":
            return failure(name, trouble.detail, trouble.advice)
        return Finding(name, trouble.verdict, trouble.detail, trouble.advice)
    except Exception as error:
        said = failure(name, " ".join(f"{type(error).__name__}: {error}".split()))
        return structs.replace(said, detail=said.detail[:_LONGEST_ERROR])
