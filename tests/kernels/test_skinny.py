"""The GEMM for a few tokens. It is in Gluon, which the interpreter cannot run."""

import pytest
import torch

from aserve.kernels.activation.reference import SQUARED_RELU, SWIGLU
from aserve.kernels.gemm.skinny import fits_skinny
from tests.kernels.cases import matrix_in, normal
from tests.kernels.test_few_tokens import check_gemv, on_hopper


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize(
    ("outputs", "inputs", "dtype", "activation", "adds"),
    [
        (70, 24, torch.float16, SQUARED_RELU, True),
        (70, 576, torch.bfloat16, SWIGLU, True),
        (130, 1024, torch.bfloat16, None, False),
        (38, 2048, torch.float16, None, True),
        (38, 3072, torch.bfloat16, None, False),  # the norm is then a launch of its own
        (6600, 1000, torch.bfloat16, SWIGLU, True),  # large, and so with fewer warps
    ],
)
def test_with_the_norm_before_it_and_the_activation_after(outputs, inputs, dtype, activation, adds):
    matrix = matrix_in("plain", outputs, inputs, dtype=dtype)
    for tokens in 3, 8:
        assert fits_skinny(normal(tokens, inputs, dtype=dtype), matrix)
        check_gemv(matrix, tokens, activation, adds)
