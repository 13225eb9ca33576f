"""The second half of split-K: add up the partial sums."""

import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.dependent_launch import await_previous, dependent_launch

_BLOCK = 512


@triton.jit
def _add_splits(
    parts, bias, out, size, outputs, SPLITS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """In a fixed order, so that a run can be repeated bit for bit."""
    await_previous(PDL)
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for split in tl.static_range(SPLITS):
        total += tl.load(parts + split * size + at, at < size)
    if bias is not None:
        total += tl.load(bias + at % outputs).to(tl.float32)
    tl.store(out + at, total, at < size)


def add_splits(parts: Tensor, bias: Tensor | None, out: Tensor) -> Tensor:
    """From [splits, tokens, outputs] in float32 into `out`."""
    _add_splits[(triton.cdiv(out.numel(), _BLOCK),)](
        parts, bias, out, out.numel(), out.shape[1], len(parts), _BLOCK, **dependent_launch(out)
    )
    return out
