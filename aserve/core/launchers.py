"""What `mpiexec` and `srun` tell a process through its environment."""

import os
import sys
from pathlib import Path

# From the process that starts ranks to the frontend, when that process is rank 0.
RANKS_VARIABLE = "ASERVE_LAUNCHED_RANKS"

_PREFIXES = ("OMPI_", "OPAL_", "ORTE_", "PRTE_", "PMIX_", "PMI_", "HYDRA_", "HYDI_", "SLURM_")
_NAMES = ("MPI_LOCALNRANKS", "MPI_LOCALRANKID")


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


def python_path() -> str:
    """Lets a child find the packages that this process found, however it came to find them."""
    return os.pathsep.join([*filter(None, sys.path), str(Path(__file__).parents[2])])
