"""What the terminal shows while a model loads."""

import sys
import time
from typing import TYPE_CHECKING

from aserve.core.messages import Progress, Ready

if TYPE_CHECKING:
    import rich.progress

MODEL_HELP = "A model's name on the Hugging Face hub, or the folder of a checkpoint."


class StartupDisplay:
    """A bar for each phase on a terminal, and a line for each in a log."""

    def __init__(self) -> None:
        self._began = time.monotonic()
        self._phase = ""
        self._bar: rich.progress.Progress | None = None

    def show(self, progress: Progress) -> None:
        if progress.phase != self._phase:
            self.clear()
            self._phase = progress.phase
            if sys.stderr.isatty():
                self._bar = _start_bar(progress.phase)
            else:
                print(f"{progress.phase} ...", file=sys.stderr, flush=True)
        if self._bar is not None:
            self._bar.update(self._bar.task_ids[0], completed=progress.done, total=progress.total)
            if progress.done == progress.total:  # new ranks after a failure have no summary
                self.clear()

    def clear(self) -> None:
        if self._bar is not None:
            self._bar.stop()
        self._bar, self._phase = None, ""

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
            f"{capacity.cache_tokens:,}, up to {capacity.rows} requests at once."
        )
        lines.append(f"Ready in {time.monotonic() - self._began:.1f} s: {phases}.")
        self.clear()
        print(*lines, sep="\n", file=sys.stderr, flush=True)


def _start_bar(phase: str) -> "rich.progress.Progress":
    import rich.console
    import rich.progress

    bar = rich.progress.Progress(console=rich.console.Console(stderr=True), transient=True)
    bar.add_task(phase)
    bar.start()
    return bar
