"""Programmatic dependent launch: a kernel is set up while the one before it still runs."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

SINCE = (9, 0)  # compute capability


def dependent_launch(operand: Tensor) -> dict[str, bool]:
    """Launch options for a kernel that starts with `await_previous`."""
    early = operand.is_cuda and torch.cuda.get_device_capability(operand.device) >= SINCE
    return {"PDL": early, "launch_pdl": early}


@triton.jit
def await_previous(PDL: tl.constexpr):
    """Only loads of weights may come before it. Any other load, store or return would race."""
    if PDL:
        gdc_launch_dependents()  # first, so that a product further on can fetch its weights
        gdc_wait()
