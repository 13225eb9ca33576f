"""Tells a stall from slow work, by the ranks' reports. No I/O and no clock: it counts ticks."""

from aserve.core.messages import Report, report_period
from aserve.core.options import Options

# Loading a native library or capturing a graph holds the GIL, and a cold disk can be slow.
_START_UP_SECONDS = 120.0


class Watchdog:
    """Time in which the frontend itself was suspended or blocked is held against no rank."""

    def __init__(self, options: Options) -> None:
        self.period = report_period(options)
        self.serving = False
        self.reports: dict[int, Report] = {}
        self._timeout = options.stall_timeout
        self._silent = [0.0] * options.ranks
        self._still = 0.0  # since any rank advanced, while some had work

    @property
    def worried(self) -> bool:
        """Whether the ranks have been quiet for longer than a rank that serves may be."""
        return max(self._still, *self._silent) > self._timeout

    @property
    def silent_pids(self) -> list[int]:
        return [report.pid for rank, report in self.reports.items() if self._is_silent(rank)]

    def begin_serving(self) -> None:
        self.serving, self._still, self._silent = True, 0.0, [0.0] * len(self._silent)

    def hear(self, report: Report) -> None:
        self.reports[report.rank] = report
        self._silent[report.rank] = 0.0
        if report.advanced or not any(each.activity for each in self.reports.values()):
            self._still = 0.0

    def tick(self) -> bool:
        """Call once a period. True if the ranks have stalled."""
        self._silent = [seconds + self.period for seconds in self._silent]
        self._still += self.period
        patience = self._timeout if self.serving else max(self._timeout, _START_UP_SECONDS)
        return max(self._still, *self._silent) > patience

    def summary(self) -> str:
        lines = [self._describe(rank) for rank in range(len(self._silent))]
        if self._is_silent(0) and len(lines) > 1:
            lines[1:] = ["the other ranks report through it"]
        return f"No progress within stall_timeout ({self._timeout:g} s): {'; '.join(lines)}."

    def stacks(self) -> str:
        return "".join(
            f"\nThe device thread of rank {rank}:\n{report.stacks}"
            for rank, report in sorted(self.reports.items())
            if report.stacks
        )

    def _is_silent(self, rank: int) -> bool:
        return self._silent[rank] > self._timeout / 2

    def _describe(self, rank: int) -> str:
        if (report := self.reports.get(rank)) is None:
            return f"rank {rank} has never answered"
        name = f"rank {rank} (pid {report.pid})"
        if self._is_silent(rank):
            last = f"at `{report.activity}`" if report.activity else "idle"
            return f"{name} has not answered for {self._silent[rank]:.1f} s, and was last {last}"
        if not report.activity:
            return f"{name} is idle"
        return f"{name} has been at `{report.activity}` for {report.activity_seconds:.1f} s"
