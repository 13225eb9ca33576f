"""What the doctor and its ranks say to each other, and what a user is to do about a failure."""

import os
import re
import socket
from pathlib import Path
from typing import Literal

from msgspec import Struct

Verdict = Literal["ok", "skip", "warn", "FAIL"]

# By a check's name up to its colon, for a failure that brings no advice of its own.
ADVICE = {
    "software": "Install aserve again, in a new virtual environment.",
    "host": "Check that /proc and /sys are mounted.",
    "driver": "Check that nvidia-smi runs, and look for Xid errors in dmesg.",
    "compiler": "Install gcc and Python's headers (python3-dev), or set CC to a compiler.",
    "kernels": "Check that Triton is the version that came with torch, and that its cache, "
    "TRITON_CACHE_DIR or ~/.triton, can be written.",
    "DeepGEMM": "Run pip install '.[deep-gemm]' in aserve's checkout, and set CUDA_HOME to a CUDA "
    "toolkit that has nvcc. Or serve with --moe-backend triton.",
    "shared memory": "Mount a larger /dev/shm: --shm-size 16g in Docker, or an emptyDir with "
    "medium Memory in Kubernetes.",
    "interfaces": "Set GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME to an interface that is up, or "
    "unset them.",
    "MPI": "Check that `mpiexec -n 2 python -m mpi4py.bench helloworld` runs here.",
    "process group": "The ranks must reach each other on any TCP port. GLOO_SOCKET_IFNAME and "
    "NCCL_SOCKET_IFNAME choose the interface, and NCCL_DEBUG=INFO shows what NCCL tries. If "
    "NCCL_P2P_DISABLE=1 helps, turn off PCIe ACS or the IOMMU.",
    "peer access": "Turn off PCIe ACS or the IOMMU, or set NCCL_P2P_DISABLE=1.",
    "all-reduce": "Serve with an --allreduce that passes. If none does, run this again with "
    "NCCL_DEBUG=INFO.",
    "dispatch": "Serve with --allreduce nccl, which turns peer memory off. If the all-to-all "
    "fails too, use --tp in place of --ep.",
}
_SECRET_NAME = re.compile("KEY|TOKEN|SECRET|PASS|CREDENTIAL|AUTH", re.IGNORECASE)
_SHORTEST_HIDDEN = 4  # a shorter word would also match inside ordinary text


class Examination(Struct, frozen=True):
    """The doctor's order to the ranks."""

    device: Literal["auto", "cpu", "cuda"]
    timeout: float
    machine: bool  # whether to run the checks that need no other rank


class Begun(Struct, tag=True):
    check: str


class Finding(Struct, tag=True, frozen=True):
    check: str
    verdict: Verdict
    detail: str
    advice: str = ""
    ranks: tuple[int, ...] = ()  # those that found this, unless all did


class Finished(Struct, tag=True):
    gpus: int  # that rank 0 can use


class Trouble(Exception):
    """Ends a check with another verdict than ok."""

    def __init__(self, verdict: Verdict, detail: str, advice: str = "") -> None:
        self.verdict, self.detail, self.advice = verdict, detail, advice


def failure(check: str, detail: str, advice: str = "") -> Finding:
    return Finding(check, "FAIL", redact(detail), advice or ADVICE[check.partition(":")[0]])


def redact(text: str) -> str:
    """A library's error, less credentials, addresses, and the names of this host and its user."""
    hidden = {value: "<secret>" for name, value in os.environ.items() if _SECRET_NAME.search(name)}
    hidden |= {str(Path.home()): "~", socket.gethostname(): "<host>"}
    for word in sorted(hidden, key=len, reverse=True):
        if len(word) >= _SHORTEST_HIDDEN:
            text = text.replace(word, hidden[word])
    return re.sub(r"\b\d{1,3}(\.\d{1,3}){3}\b", "<address>", text)
