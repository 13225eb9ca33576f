"""Programmatic dependent launch: a kernel is set up while the one before it still runs."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from aserve.kernels.hardware import capability

SINCE = (9, 0)  # compute capability


def dependent_launch(operand: Tensor) -> dict[str, bool]:
    """Launch options for a kernel that starts with `await_previous`."""
    early = capability(operand.device) >= SINCE
    return {"PDL": early, "launch_pdl": early}


@triton.jit
def await_previous(PDL: tl.constexpr):
    """Only loads of what the step's layers do not write, such as weights, may come before it.

    That includes the step's layout, whose kernel is launched in the usual way. Some program of each
    launch must wait, or the next kernel could overtake the previous one.
    """
    if PDL:
        gdc_launch_dependents()  # first, so that a GEMM further on can fetch its weights
        gdc_wait()


@triton.jit
def start_next(PDL: tl.constexpr):
    """For a kernel that has slow loads before its `await_previous`."""
    if PDL:
        gdc_launch_dependents()


@triton.jit
def prefetch_to_l2(starts, BYTES: tl.constexpr):
    """Begin to fetch BYTES from each of these addresses. Both must be multiples of 16."""
    tl.inline_asm_elementwise(
        "cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0;", "=r,l,r",
        [starts, tl.full(starts.shape, BYTES, tl.int32)], tl.int32, is_pure=False, pack=1,
    )  # fmt: skip


@triton.jit
def prefetch_span(start, count):
    """The same for `count` numbers from one address. One thread asks for them all."""
    size = count * (start.dtype.element_ty.primitive_bitwidth // 8)
    tl.inline_asm_elementwise(
        "{ .reg .pred p; mov.u32 $0, %tid.x; setp.eq.u32 p, $0, 0;"
        " @p cp.async.bulk.prefetch.L2.global [$1], $2; }",
        "=&r,l,r", [start, size], tl.int32, is_pure=False, pack=1,
    )  # fmt: skip
