"""How far a run has got, on standard error."""

import sys
import time

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn


class ProgressLine:
    """A bar on a terminal, and a line every ten seconds in a log."""

    def __init__(self, title: str, total: int) -> None:
        self._title, self._total, self._done = title, total, 0
        self._bar = None
        if sys.stderr.isatty():
            # No thread redraws it, for that would take time from the benchmark's client.
            self._bar = Progress(
                BarColumn(),
                TextColumn("{task.description}", markup=False),
                console=Console(stderr=True),
                auto_refresh=False,
                redirect_stdout=False,
            )
            self._task = self._bar.add_task("", total=total)
            self._bar.start()
            self._bar.console.show_cursor()  # a run that is interrupted must not leave it hidden
        self._began = self._shown = time.monotonic()
        self._show("")

    def restart_clock(self) -> None:
        self._began = time.monotonic()

    def advance(self, remark: str = "") -> None:
        self._done += 1
        now = time.monotonic()
        if self._done == self._total:
            self._show(f" in {now - self._began:.1f} s{remark}")
            if self._bar is not None:
                self._bar.stop()
        elif now - self._shown >= (10 if self._bar is None else 0.2):
            left = (now - self._began) * (self._total / self._done - 1)
            self._shown = now
            self._show(f", about {left:.0f} s left{remark}")

    def _show(self, tail: str) -> None:
        line = f"{self._title}: {self._done} of {self._total}{tail}"
        if self._bar is None:
            print(line, file=sys.stderr, flush=True)
        else:
            self._bar.update(self._task, completed=self._done, description=line, refresh=True)
