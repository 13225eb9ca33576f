"""Rank processes that outlive the models loaded into them."""

import os
import threading
import time
import weakref
from itertools import zip_longest
from typing import ClassVar, Self

from aserve.core.errors import StartupError
from aserve.core.launchers import RANKS_VARIABLE, launched_size
from aserve.core.options import Options
from aserve.workers.external import RANK_PROGRAM, external_launcher, join_launcher, refuse_replicas
from aserve.workers.launcher import Launcher
from aserve.workers.ray_cluster import RayCluster
from aserve.workers.remote import Cluster, RemoteLauncher
from aserve.workers.ssh import SshCluster


class Workers:
    """`size` ranks that serve one model after another, without starting Python and torch again.

    They start at once, in the background. Pass the pool as `LLM(model, workers=pool)`; a model may
    use fewer ranks than the pool has. Ranks that fail are replaced when they are next needed.
    """

    _program: ClassVar[tuple[str, ...]] = RANK_PROGRAM

    def __init__(self, size: int) -> None:
        if not isinstance(size, int) or isinstance(size, bool) or size < 1:
            raise ValueError(f"Workers needs a number of ranks, 1 or more, and got {size!r}.")
        self._start(size, replicas=1)

    def close(self) -> None:
        """End the ranks, and return when their memory is free. Harmless twice."""
        with self._lock:
            self._closed = True
            self._dismiss()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self, size: int, replicas: int) -> None:
        if size > 1:
            join_launcher(self._program)
        refuse_replicas(replicas)
        self.size = size
        adopted = external_launcher(size)
        self._relaunches = adopted is None
        self._lock = threading.RLock()
        self._closed = False
        # The death of a rank ends its whole MPI world, so each replica needs a launcher of its own.
        self._launchers = [adopted] if adopted else []
        self._world_size = size
        self._lent: set[int] = set()  # indexes into `_launchers`
        self._spares: list[Launcher] = []  # at most one, which can replace any replica
        self._dismiss = weakref.finalize(self, _dismiss, os.getpid(), self._launchers, self._spares)
        if not adopted:
            self._divide(replicas)

    def _divide(self, replicas: int) -> None:
        """Start the ranks afresh, as this many worlds of equal size."""
        _dismiss(os.getpid(), self._launchers)
        self._launchers.clear()
        self._world_size = self.size // replicas
        for replica in range(replicas):
            self._launchers.append(self._launch(replica))

    def _launch(self, replica: int) -> Launcher:
        return Launcher.launch(self._world_size, self._program)

    def _keep_spare(self, *, by_default: bool) -> None:
        """Do nothing: only a pool that an engine made for itself keeps spare ranks."""

    def _take_spare(self) -> Launcher | None:
        if self._spares and self._spares[0].alive:
            return self._spares.pop()
        _dismiss(os.getpid(), self._spares)
        self._spares.clear()
        return None

    def _lend(self, ranks: int, replica: int, replicas: int) -> Launcher:
        """The world for one of a model's replicas, each of which has this many ranks."""
        with self._lock:
            if self._closed:
                raise StartupError("These workers have been closed.")
            divided = ranks <= self._world_size and replicas <= len(self._launchers)
            if replica in self._lent or (self._lent and not divided):
                raise StartupError("These workers serve another model. Close its LLM first.")
            if (needed := ranks * replicas) > self.size:
                raise StartupError(f"This layout needs {needed} ranks; the pool has {self.size}.")
            if not divided:
                refuse_replicas(replicas)
                self._divide(replicas)
            elif not self._launchers[replica].alive:
                if not self._relaunches:
                    raise StartupError("The launcher's ranks have ended. Launch them again.")
                _dismiss(os.getpid(), [self._launchers[replica]])
                self._launchers[replica] = self._take_spare() or self._launch(replica)
            self._lent.add(replica)
            return self._launchers[replica]

    def _take_back(self, replica: int) -> None:
        self._lent.discard(replica)


class _OwnWorkers(Workers):
    """A pool for one model, divided among its replicas from the start."""

    def __init__(self, options: Options) -> None:
        self._spare = os.environ.get("ASERVE_SPARE_RANKS", "")
        if self._spare not in ("", "0", "1"):
            raise StartupError(f"ASERVE_SPARE_RANKS must be 0 or 1, and is {self._spare!r}.")
        self._cluster = open_cluster(options) if options.clustered else None
        self._start(options.ranks, options.replicas)

    def _launch(self, replica: int) -> Launcher:
        if self._cluster is None:
            return super()._launch(replica)
        return RemoteLauncher(self._cluster, replica, self._program)

    def _keep_spare(self, *, by_default: bool) -> None:
        """Start a replica's ranks ahead of a failure. They import torch, and then wait."""
        with self._lock:
            wanted = self._spare == "1" if self._spare else by_default
            if wanted and self._relaunches and not (self._cluster or self._spares or self._closed):
                self._spares.append(self._launch(0))


def launch_workers(options: Options) -> Workers:
    return _OwnWorkers(options)


def open_cluster(options: Options) -> Cluster:
    if RANKS_VARIABLE in os.environ or launched_size():
        raise StartupError(
            "With hosts or Ray, aserve starts the ranks itself. Run it without mpiexec or srun."
        )
    return RayCluster(options) if options.hosts is None else SshCluster(options)


def _dismiss(owner: int, *lists: list[Launcher]) -> None:
    if os.getpid() == owner:  # a forked copy of the frontend has no say over its ranks
        endings = [launcher.ending(gently=True) for launchers in lists for launcher in launchers]
        for pauses in zip_longest(*endings, fillvalue=0.0):
            time.sleep(max(pauses))
