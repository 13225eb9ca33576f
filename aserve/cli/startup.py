"""What the terminal shows while a model loads."""

import sys
import time

from aserve.core.messages import Progress, Ready

MODEL_HELP = "A model's name on the Hugging Face hub, or the folder of a checkpoint."
_BAR = 24


class StartupDisplay:
    """A bar for each phase on a terminal, and a line for each in a log."""

    def __init__(self) -> None:
        self._began = time.monotonic()
        self._phase = ""
        self._redraws = sys.stderr.isatty()

    def show(self, progress: Progress) -> None:
        if self._redraws:
            filled = _BAR * progress.done // max(progress.total, 1)
            bar = f"[{'#' * filled:{_BAR}}] {100 * progress.done // max(progress.total, 1)}%"
            print(f"\x1b[K{progress.phase} {bar}", end="\r", file=sys.stderr, flush=True)
        elif progress.phase != self._phase:
            print(f"{progress.phase} ...", file=sys.stderr, flush=True)
        self._phase = progress.phase

    def clear(self) -> None:
        if self._redraws:
            print("\x1b[K", end="", file=sys.stderr, flush=True)

    def summarize(self, ready: Ready) -> None:
        capacity = ready.capacity
        phases = ", ".join(f"{name} {time:.1f} s" for name, time in ready.phase_seconds.items())
        lines = [
            f"Rank {rank.rank} (pid {rank.pid} on {rank.host}): layers {rank.layers[0]} to "
            f"{rank.layers[1] - 1}, " + ", ".join(f"{k} {v}" for k, v in rank.path.items())
            for rank in ready.ranks
        ]
        lines.append(
            f"Context of {capacity.max_model_len:,} tokens, cache of "
            f"{capacity.pages * capacity.page_size:,}, up to {capacity.rows} requests at once."
        )
        lines.append(f"Ready in {time.monotonic() - self._began:.1f} s: {phases}.")
        self.clear()
        print(*lines, sep="\n", file=sys.stderr, flush=True)
