"""Unquantized experts for a lone token, in two GEMVs. The second also adds up the experts."""

from torch import Tensor

from aserve.kernels.activation.reference import Activation
from aserve.kernels.experts.reference import Choices
from aserve.kernels.gemm.reference import GemmInput, Matrix
from aserve.kernels.gemm.ring_gemv import fits_ring, ring_gemv


def fits_lone(x: Tensor, choices: Choices, gate_up: Matrix, down: Matrix) -> bool:
    unbiased = gate_up.bias is None and down.bias is None
    return unbiased and fits_ring(x, gate_up) and fits_ring(x, down, choices.experts.shape[1])


def mix_lone(
    x: Tensor, choices: Choices, gate_up: Matrix, down: Matrix, activation: Activation, shared: int
) -> Tensor:
    """The last `shared` choices are the last experts of the stacks."""
    inner = ring_gemv(GemmInput(x), gate_up, None, activation, choices, shared)
    return ring_gemv(GemmInput(inner), down, None, None, choices, shared)
