"""The part of Triton's start-up that needs no model, so that a spare rank has it behind it."""

import threading

import torch

from aserve.kernels.suite import triton_kernels


def preload_triton() -> None:
    """This makes no CUDA context, and so takes none of a GPU's memory."""
    if torch.cuda.is_available():
        from triton.runtime.cache import triton_key

        triton_kernels()
        # Before its first kernel, Triton hashes its own library. That overlaps reading the weights.
        threading.Thread(target=triton_key, name="Triton's key", daemon=True).start()
