"""What the terminal shows while a model loads."""

import sys
import time
from typing import TYPE_CHECKING, Any

from aserve.core.logs import logs_json, say
from aserve.core.messages import Progress

if TYPE_CHECKING:
    import rich.progress

    from aserve.llm.engine import Engine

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
            if sys.stderr.isatty() and not logs_json():
                self._bar = _start_bar(progress.phase)
            else:
                say(f"{progress.phase} ...")
        if self._bar is not None:
            self._bar.update(self._bar.task_ids[0], completed=progress.done, total=progress.total)
            if progress.done == progress.total:  # new ranks after a failure have no summary
                self.clear()

    def clear(self) -> None:
        if self._bar is not None:
            self._bar.stop()
        self._bar, self._phase = None, ""

    def summarize(self, engine: "Engine") -> None:
        status, starts = engine.status(), [each.ready for each in engine.supervisors]
        slowest = max((ready.phase_seconds for ready in starts), key=lambda s: sum(s.values()))
        phases = ", ".join(f"{name} {time:.1f} s" for name, time in slowest.items())
        groups = len(status["groups"])
        rows = sum(each.ready.capacity.rows * len(each.groups) for each in engine.supervisors)
        lines = [_describe_rank(rank, groups) for rank in status["ranks"]]
        cache = "no cache" if engine.pooling else f"cache of {status['cache_tokens']:,}"
        lines.append(
            f"Context of {status['max_model_len']:,} tokens, {cache}, "
            f"up to {rows} requests at once{f', over {groups} groups' if groups > 1 else ''}."
        )
        lines.append(f"Ready in {time.monotonic() - self._began:.1f} s: {phases}.")
        self.clear()
        for line in lines:
            say(line)


def _describe_rank(rank: dict[str, Any], groups: int) -> str:
    first, end = rank["layers"]
    group = f"group {rank['group']}, " if groups > 1 else ""
    return (
        f"Rank {rank['rank']} (pid {rank['pid']} on {rank['host']}): {group}layers {first} to "
        f"{end - 1}, " + ", ".join(f"{name} {value}" for name, value in rank["path"].items())
    )


def _start_bar(phase: str) -> "rich.progress.Progress":
    import rich.console
    import rich.progress

    bar = rich.progress.Progress(console=rich.console.Console(stderr=True), transient=True)
    bar.add_task(phase)
    bar.start()
    return bar
