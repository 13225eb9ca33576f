"""The launcher with which the frontend starts several ranks."""

import os
import shutil
import sysconfig

from aserve.core.errors import StartupError

# pip's MPICH comes with a launcher for one host, which unlike its usual one opens no port.
FORKER = "mpiexec.gforker"

# Each MPI reads its own settings and ignores the rest, so there is no need to tell them apart.
SETTINGS = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_plm_rsh_agent": "false",  # never run on one host, but it insists on finding ssh
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
    # Shared memory alone, so that no rank listens on a network.
    "UCX_TLS": "self,sm",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
}
# Between hosts, MPI carries only small messages, for which TCP needs no set-up.
NETWORK_SETTINGS = {"MPIR_CVAR_CH4_NETMOD": "ofi", "FI_PROVIDER": "tcp"}


def find_hydra() -> str:
    """MPICH's launcher for several hosts."""
    folders = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    if found := shutil.which("mpiexec.hydra", path=folders):
        return found
    raise StartupError("aserve starts ranks on other hosts with MPICH. Run `pip install mpich`.")


def find_mpiexec() -> str:
    wanted = os.environ.get("ASERVE_MPIEXEC")
    if not wanted and (forker := shutil.which(FORKER, path=sysconfig.get_path("scripts"))):
        return forker
    if found := shutil.which(wanted or "mpiexec"):
        return found
    raise StartupError(
        f"Several ranks need MPI, and {wanted or 'mpiexec'} was not found. Run `pip install "
        "mpich`, or set ASERVE_MPIEXEC to your MPI's launcher."
    )
