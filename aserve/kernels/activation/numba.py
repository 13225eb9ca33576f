"""SwiGLU in one call and one pass over memory, where torch would make three."""

import numpy as np
import torch
from torch import Tensor

from aserve.kernels.activation import reference
from aserve.kernels.activation.reference import Activation
from aserve.kernels.cpu.exponential import exp
from aserve.kernels.cpu.launch import BF16, kernel, own_share
from aserve.kernels.cpu.vectors import read, store


@kernel(BF16, BF16, int, int)
def _swiglu(arguments):
    x, out, tokens, size = arguments[0]
    for token in range(tokens):
        for at in own_share(size):
            gate, up = read(x, 2 * token * size + at), read(x, (2 * token + 1) * size + at)
            store(out, token * size + at, gate * up / (np.float32(1) + exp(-gate)))


def activate(x: Tensor, activation: Activation) -> Tensor:
    if activation.kind != "swiglu" or x.ndim != 2 or x.dtype is not BF16:
        return reference.activate(x, activation)
    tokens, size = x.shape[0], x.shape[1] // 2
    out = torch.empty(tokens, size, dtype=BF16)
    _swiglu(x.contiguous(), out, tokens, size)
    return out
