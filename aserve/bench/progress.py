"""How far a run has got, on standard error."""

import sys
import time


class ProgressLine:
    """Redrawn in place on a terminal, and written every ten seconds to a log."""

    def __init__(self, title: str, total: int) -> None:
        self._title, self._total, self._done = title, total, 0
        self._redraws = sys.stderr.isatty()
        self._began = self._shown = time.monotonic()
        self._show("")

    def restart_clock(self) -> None:
        self._began = time.monotonic()

    def advance(self, remark: str = "") -> None:
        self._done += 1
        now = time.monotonic()
        if self._done == self._total:
            self._show(f" in {now - self._began:.1f} s{remark}")
            if self._redraws:
                print(file=sys.stderr)
        elif now - self._shown >= (0.2 if self._redraws else 10):
            left = (now - self._began) * (self._total / self._done - 1)
            self._shown = now
            self._show(f", about {left:.0f} s left{remark}")

    def _show(self, tail: str) -> None:
        line = f"{self._title}: {self._done} of {self._total}{tail}"
        if self._redraws:
            print(f"\x1b[K{line}", end="\r", file=sys.stderr, flush=True)
        else:
            print(line, file=sys.stderr, flush=True)
