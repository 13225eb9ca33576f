"""Rank processes that outlive the models loaded into them."""

import os
import threading
import time
import weakref
from typing import ClassVar, Self

from aserve.core.errors import StartupError
from aserve.workers.external import RANK_PROGRAM, external_launcher, join_launcher
from aserve.workers.launcher import Launcher


class Workers:
    """`size` ranks that serve one model after another, without starting Python and torch again.

    They start at once, in the background. Pass the pool as `LLM(model, workers=pool)`; a model may
    use fewer ranks than the pool has. Ranks that fail are replaced when they are next needed.
    """

    _program: ClassVar[tuple[str, ...]] = RANK_PROGRAM

    def __init__(self, size: int) -> None:
        if not isinstance(size, int) or isinstance(size, bool) or size < 1:
            raise ValueError(f"Workers needs a number of ranks, 1 or more, and got {size!r}.")
        if size > 1:
            join_launcher(self._program)
        self.size = size
        adopted = external_launcher(size)
        self._relaunches = adopted is None
        self._lock = threading.RLock()
        self._lent = self._closed = False
        self._last_load: object = None
        self._hire(adopted or Launcher.launch(size, self._program))

    def close(self) -> None:
        """End the ranks, and return when their memory is free. Harmless twice."""
        with self._lock:
            self._closed = True
            self._dismiss()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _hire(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._dismiss = weakref.finalize(self, _dismiss, launcher, os.getpid())

    def _lend(self, ranks: int) -> Launcher:
        with self._lock:
            if self._closed:
                raise StartupError("These workers have been closed.")
            if self._lent:
                raise StartupError("These workers serve another model. Close its LLM first.")
            if ranks > self.size:
                raise StartupError(f"This layout needs {ranks} ranks; the pool has {self.size}.")
            if not self._launcher.alive:
                if not self._relaunches:
                    raise StartupError("The launcher's ranks have ended. Launch them again.")
                self._dismiss()
                self._hire(Launcher.launch(self.size, self._program))
            self._lent = True
            return self._launcher

    def _take_back(self) -> None:
        self._lent = False


def _dismiss(launcher: Launcher, owner: int) -> None:
    if os.getpid() == owner:  # a forked copy of the frontend has no say over its ranks
        for pause in launcher.ending(gently=True):
            time.sleep(pause)
