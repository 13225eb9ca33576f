"""What a launcher tells a process through its environment, and what ties their lives together."""

import ctypes
import os
import signal
import sys
from pathlib import Path

# From the process that starts ranks to the frontend, when that process is rank 0.
RANKS_VARIABLE = "ASERVE_LAUNCHED_RANKS"
# From the frontend to ranks on other hosts: how rank 0 proves itself, and a `HostShare`'s place.
SECRET_VARIABLE, PLACE_VARIABLE = "ASERVE_LAUNCHED_SECRET", "ASERVE_LAUNCHED_PLACE"

_PREFIXES = ("OMPI_", "OPAL_", "ORTE_", "PRTE_", "PMIX_", "PMI_", "HYDRA_", "HYDI_", "SLURM_")
_NAMES = ("MPI_LOCALNRANKS", "MPI_LOCALRANKID")
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def launched_size() -> int | None:
    """How many processes a launcher started, if one started this one."""
    if size := os.environ.get("OMPI_COMM_WORLD_SIZE") or os.environ.get("PMI_SIZE"):
        return int(size)
    # A lone task is how people get a shell or a job onto a node, and is no world.
    tasks = int(os.environ.get("SLURM_STEP_NUM_TASKS") or 1)
    return tasks if tasks > 1 else None


def without_launcher() -> dict[str, str]:
    """This environment, for a child that must not take itself for a rank of the same world."""
    return {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(_PREFIXES) and name not in _NAMES
    }


def place_on_host(replica: int, replicas: int, ranks: int) -> tuple[int, int]:
    """For a replica with `ranks` on this host: how many others come before them, and all there."""
    if place := os.environ.get(PLACE_VARIABLE):
        first, total = map(int, place.split(","))
        return first, max(total, ranks)
    return replica * ranks, replicas * ranks


def die_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)


def adopt_orphans() -> None:
    """Descendants whose parent dies become this process's children, where it can find them."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def python_path() -> str:
    """Lets a child find the packages that this process found, however it came to find them."""
    return os.pathsep.join([*filter(None, sys.path), str(Path(__file__).parents[2])])
