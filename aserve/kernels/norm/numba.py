"""RMSNorm and the residual add in one call, where torch would make nine."""

import math

import torch
from torch import Tensor

from aserve.kernels.cpu.launch import BF16, FLOAT32, kernel, own_share
from aserve.kernels.cpu.vectors import LANES, given, load, splat, store, total
from aserve.kernels.norm import reference
from aserve.kernels.norm.reference import Norm, Normed


@kernel(BF16, BF16, BF16, FLOAT32, BF16, BF16, int, int, float)
def _add_norm(arguments):
    x, residual, weight, wide_weight, added, out, tokens, size, eps = arguments[0]
    for token in own_share(tokens):
        start, squares = token * size, splat(0)
        for at in range(start, start + size, LANES):
            if given(residual):
                store(added, at, load(x, at) + load(residual, at))
            squares += load(added, at) * load(added, at)
        scale = splat(1 / math.sqrt(total(squares) / size + eps))
        for at in range(0, size, LANES):
            factor = load(weight, at) if given(weight) else load(wide_weight, at)
            store(out, start + at, load(added, start + at) * scale * factor)


def add_norm(x: Tensor, residual: Tensor | None, norm: Norm) -> Normed:
    size = x.shape[-1]
    if norm.output != "plain" or size % LANES or x.dtype is not BF16:
        return reference.add_norm(x, residual, norm)
    x, tokens = x.contiguous(), x.numel() // size
    added, out = x, torch.empty_like(x)
    if residual is not None:
        added, residual = torch.empty_like(x), residual.contiguous()
    weights = (norm.weight, None) if norm.weight.dtype is BF16 else (None, norm.weight)
    _add_norm(x, residual, *weights, added, out, tokens, size, norm.eps, parallel=tokens > 16)
    return Normed(added, out)
