"""16-bit GEMMs on CPUs that have instructions for them, and on CPUs that do not."""

import torch
import torch.nn.functional as F
from torch import Tensor

_TILE = 1 << 19  # weights; small enough to be read back from the processor's cache
_USUAL_TOKENS = 16  # a hint; any number works
FEW_TOKENS = 3  # up to here a GEMM is memory-bound, so reading 16-bit weights is faster


def pack(weight: Tensor) -> Tensor:
    """Into oneDNN's own layout, which `F.linear` would make anew for every call."""
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_TOKENS)
    return packed


def packed_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    out: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
    return out


class WideningLinear:
    """Keeps weights narrow, and widens a tile at a time for the float32 routines."""

    def __init__(self) -> None:
        self._tile = torch.empty(_TILE, dtype=torch.float32)

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if x.shape[0] <= FEW_TOKENS:
            return F.linear(x, weight, bias)
        columns = x.float().T
        out = columns.new_empty(weight.shape[0], x.shape[0])
        step = _TILE // weight.shape[1]
        for start in range(0, weight.shape[0], step):
            narrow = weight[start : start + step]
            wide = self._tile[: narrow.numel()].view(narrow.shape).copy_(narrow)
            torch.mm(wide, columns, out=out[start : start + step])
        if bias is not None:
            out += bias[:, None]
        return out.to(x.dtype).T.contiguous()
