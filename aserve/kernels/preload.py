"""The parts of a GPU rank's start-up that need no model, so that a spare rank has them behind it.

None makes a CUDA context, and so none takes a GPU's memory.
"""

import ctypes
import threading
from contextlib import suppress


def start_before_torch() -> None:
    """Begin what takes long without the GIL, which importing torch then hides."""
    with suppress(OSError, ImportError):  # a machine with no driver, or a CPU's installation
        driver = ctypes.CDLL("libcuda.so.1")
        threading.Thread(target=driver.cuInit, args=[0], name="CUDA driver", daemon=True).start()
        from triton.runtime.cache import triton_key

        # Before its first kernel, Triton hashes the 400 MB of its own library.
        threading.Thread(target=triton_key, name="Triton's key", daemon=True).start()


def import_kernels() -> None:
    import torch

    from aserve.kernels.suite import triton_kernels

    if torch.cuda.is_available():
        triton_kernels()
