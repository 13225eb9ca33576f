"""Running under the user's own `mpiexec` or `srun`."""

import os
import sys

from aserve.core.errors import StartupError
from aserve.core.launchers import RANKS_VARIABLE, launched_size, python_path
from aserve.workers.launcher import Launcher

RANK_PROGRAM = (sys.executable, "-P", "-m", "aserve.loop")


def join_launcher(program: tuple[str, ...] = RANK_PROGRAM) -> None:
    """Under a launcher, become a rank and never return. Rank 0 then runs this command again."""
    if (size := launched_size()) is None:
        return
    sys.stdout.flush()
    command = [*program, "start", str(size), sys.executable, *sys.orig_argv[1:]]
    os.execve(command[0], command, os.environ | {"PYTHONPATH": python_path()})


def refuse_replicas(replicas: int) -> None:
    """A launcher's ranks are one MPI world, in which none can fail or be replaced alone."""
    if replicas > 1 and RANKS_VARIABLE in os.environ:
        raise StartupError(
            f"This dp makes {replicas} replicas, which cannot run under mpiexec or srun: aserve "
            "has to start each one itself. Run without the launcher, or for a model with experts "
            "set ep to dp times tp."
        )


def external_launcher(size: int) -> Launcher | None:
    """The ranks that started this process, if any did."""
    if (handed := os.environ.get(RANKS_VARIABLE)) is None:
        return None
    launched, _, descriptor = handed.partition(",")
    if int(launched) != size:
        raise StartupError(
            f"The launcher started {launched} ranks, and this layout needs {size}. "
            f"Launch with -n {size}, or change tp, pp or dp."
        )
    if not descriptor:
        raise StartupError(
            "The launcher's ranks have been used, and cannot be started again. To load several "
            "models, make one `Workers` and pass it to each `LLM`."
        )
    os.environ[RANKS_VARIABLE] = launched
    return Launcher.adopt(int(descriptor))
