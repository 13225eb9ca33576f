"""A progress bar on standard error, for a terminal or a notebook."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress_bar(total: int, count: Callable[[], int]) -> Iterator[Callable[[], None]]:
    """Gives a function that redraws it. In a log it draws nothing."""
    if not total or not (sys.stderr.isatty() or "ipykernel" in type(sys.stderr).__module__):
        yield lambda: None
        return
    from rich.console import Console
    from rich.progress_bar import ProgressBar

    # Notebooks follow a carriage return and colours, but rich's own display needs their widgets.
    console = Console(stderr=True, force_terminal=True, force_jupyter=False)
    began = time.monotonic()

    def redraw(end: str = "") -> None:
        done = count()
        console.file.write("\r")
        console.print(ProgressBar(total, done, width=30), end="")
        console.file.write(f" {done:,} of {total:,} in {time.monotonic() - began:.0f} s{end}")
        console.file.flush()

    try:
        yield redraw
    finally:
        redraw("\n")
