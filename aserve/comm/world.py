"""Starting MPI, with the library that belongs to the launcher."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from aserve.core.errors import StartupError

if TYPE_CHECKING:
    from mpi4py import MPI

_OPEN_MPI = "libmpi.so.40"


def join_world(size: int) -> "MPI.Comm":
    # mpi4py would take pip's MPICH, which under Open MPI's launcher finds no peers.
    if "OMPI_COMM_WORLD_SIZE" in os.environ:
        os.environ.setdefault("MPI4PY_LIBMPI", _OPEN_MPI)
    elif "PMIX_RANK" in os.environ and "PMI_SIZE" not in os.environ:
        os.environ.setdefault("MPI4PY_LIBMPI", os.pathsep.join([_OPEN_MPI, "libmpi.so.12"]))
    # With more ranks than cores, Open MPI would give up the core at every poll.
    os.environ.setdefault("OMPI_MCA_mpi_yield_when_idle", "0")
    try:
        import mpi4py

        mpi4py.rc(thread_level="funneled", finalize=False)
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise StartupError(
            f"MPI could not be loaded. Set MPI4PY_LIBMPI to the launcher's library. ({error})"
        ) from None
    if (found := MPI.COMM_WORLD.Get_size()) != size:
        raise StartupError(
            f"{size} ranks were launched, but {MPI.get_vendor()[0]} sees a world of {found}. "
            "Set MPI4PY_LIBMPI to the launcher's own library; with srun, also check --mpi."
        )
    MPI.COMM_WORLD.Barrier()
    _unlink_shared_memory()
    return MPI.COMM_WORLD


def leave_world() -> None:
    from mpi4py import MPI

    MPI.Finalize()


def _unlink_shared_memory() -> None:
    """MPICH keeps a file that a killed rank would leave behind. Every rank has mapped it by now."""
    for mapping in psutil.Process().memory_maps():
        if mapping.path.startswith("/dev/shm/mpich_shm_"):
            Path(mapping.path).unlink(missing_ok=True)
