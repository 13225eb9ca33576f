"""Starting MPI, with the library that belongs to the launcher."""

import os
from typing import TYPE_CHECKING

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
    return MPI.COMM_WORLD


def leave_world() -> None:
    from mpi4py import MPI

    MPI.Finalize()
