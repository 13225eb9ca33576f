"""Checks of a host that need neither torch nor another rank."""

import math
import os
import platform
import re
import shutil
import socket
import subprocess
import sysconfig
import tempfile
from importlib.metadata import distributions
from pathlib import Path

import psutil

from aserve.comm.hosts import named_for_nccl
from aserve.core.cgroups import cpu_quota
from aserve.core.findings import ADVICE, Trouble, redact

MIB, GIB = 1 << 20, 1 << 30
_PACKAGES = ("aserve", "torch", "triton", "transformers", "mpi4py", "mpich", "sgl-deep-gemm", "ray")
_SETTINGS = ("CUDA_", "DG_", "FI_", "GLOO_", "MPI4PY_", "NCCL_", "OMP_NUM", "PYTORCH_", "TORCH")
_SHARED_MEMORY = Path("/dev/shm")


def versions() -> str:
    found = [f"{name} {each.version}" for name in _PACKAGES for each in distributions(name=name)]
    return ", ".join([f"Python {platform.python_version()}", *dict.fromkeys(found)])


def host() -> str:
    """Of the variables, only small numbers are shown: any other value could be a credential."""
    quota = "" if math.isinf(cores := cpu_quota()) else f" with a quota of {cores:g}"
    settings = [
        f"{name}={value}" if re.fullmatch(r"\d\d?(,\d\d?)*", value) else name
        for name, value in sorted(os.environ.items())
        if name.startswith(_SETTINGS)
    ]
    return (
        f"{platform.system()} {platform.release()} on {platform.machine()}, "
        f"{len(os.sched_getaffinity(0))} cores{quota}, "
        f"{psutil.virtual_memory().total / GIB:.0f} GiB"
        + f". Set: {' '.join(settings)}"
        * bool(settings)
    )


def compiler(*, needed: bool) -> str:
    """Triton builds a small Python extension to launch each kernel, and finds its compiler so."""
    program = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang") or "gcc"
    # Debian's own scheme points into /usr/local, where the headers are not.
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    headers = sysconfig.get_path("include", scheme)
    try:
        with tempfile.TemporaryDirectory() as folder:
            command = [program, "-shared", "-fPIC", f"-I{headers}", "-o", f"{folder}/a.so"]
            built = subprocess.run(
                [*command, "-xc", "-"], input="#include <Python.h>", capture_output=True, text=True
            )
        if not built.returncode:
            version = subprocess.check_output([program, "-dumpversion"], text=True).strip()
            return f"{Path(program).name} {version} builds a Python extension"
        said = built.stderr.strip().partition("\n")[0] or f"status {built.returncode}"
    except OSError as error:
        said = str(error.strerror)
    detail = f"{Path(program).name} cannot build a Python extension: {said}"
    if needed:
        raise Trouble("FAIL", detail)
    raise Trouble("warn", redact(f"{detail}. Only GPUs and --compile need it"), ADVICE["compiler"])


def shared_memory() -> str:
    """MPI and NCCL map files there, and die of SIGBUS when it is full."""
    with tempfile.TemporaryFile(dir=_SHARED_MEMORY):
        total, _, free = shutil.disk_usage(_SHARED_MEMORY)
    if free < GIB:
        detail = f"{_SHARED_MEMORY} has only {free // MIB} MiB free"
        raise Trouble("FAIL" if free < 32 * MIB else "warn", detail, ADVICE["shared memory"])
    return f"{_SHARED_MEMORY} holds {total / GIB:.0f} GiB"


def interfaces() -> str:
    try:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            socket.create_connection(listener.getsockname()).close()
    except OSError as error:
        raise Trouble("FAIL", f"loopback is down: {error}", "Run `ip link set lo up`.") from None
    up = {"lo": 0} | {name: s.speed for name, s in psutil.net_if_stats().items() if s.isup}
    shown = ", ".join(name + f" ({speed} Mb/s)" * bool(speed) for name, speed in up.items())
    gloo, nccl = (os.environ.get(f"{name}_SOCKET_IFNAME") for name in ("GLOO", "NCCL"))
    for name, wrong in (
        ("GLOO", gloo and not {*gloo.split(",")} <= {*up}),
        ("NCCL", nccl and not named_for_nccl(nccl, [*up])),
    ):
        if wrong:
            raise Trouble("FAIL", f"{name}_SOCKET_IFNAME does not match those that are up: {shown}")
    rdma = sorted(path.name for path in Path("/sys/class/infiniband").glob("*"))
    return f"{shown}. RDMA: {', '.join(rdma) or 'none'}"
