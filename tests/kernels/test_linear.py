import pytest
import torch
import torch.nn.functional as F

from aserve.kernels.activation.reference import SQUARED_RELU, SWIGLU, activate
from aserve.kernels.gemm import gemv, unquantized
from aserve.kernels.gemm import triton as gemm_triton
from aserve.kernels.gemm.reference import GemmInput, multiply
from aserve.kernels.norm.reference import quantize_rows
from tests.kernels.cases import HALF, assert_near, matrix_in, normal


@pytest.fixture
def launched(monkeypatch):
    """The names of the GEMM kernels that have run. Those in Gluon have tests of their own."""
    monkeypatch.setattr(gemm_triton, "fits_ring", lambda *_: False)
    monkeypatch.setattr(gemv, "fits_skinny", lambda *_: False)
    for module in gemm_triton, unquantized:
        monkeypatch.setattr(module, "fits_ring_gemm", lambda *_: False)
    names = []
    for kernel in gemv._gemv, gemm_triton._multiply, unquantized._fused:
        hooks = [lambda *_, name=kernel.fn.__name__, **__: names.append(name)]
        monkeypatch.setattr(kernel, "pre_run_hooks", hooks)
    return names


@pytest.mark.parametrize("outputs, inputs", [(67, 100), (130, 512), (5, 9000)])
@pytest.mark.parametrize(
    "tokens, kernels",
    [(1, ["_gemv"]), (2, ["_gemv"]), (3, ["_multiply"]), (32, ["_multiply"]), (33, [])],
)
def test_linear(tokens, kernels, outputs, inputs, launched):
    x, bias = normal(tokens, inputs, dtype=HALF), normal(outputs, dtype=HALF)
    weight = matrix_in("plain", outputs, inputs).values
    wanted = F.linear(x.float(), weight.float(), bias.float())
    assert_near(unquantized.linear(x, weight, bias), wanted)
    assert launched == kernels


@pytest.mark.parametrize(
    "form, tokens, kernel",
    [("fp8", 1, "_gemv"), ("fp8", 2, "_multiply"), ("block fp8", 1, "_gemv")],
)
def test_a_single_token_of_fp8_takes_the_gemv(form, tokens, kernel, launched):
    x, matrix = normal(tokens, 384, dtype=HALF), matrix_in(form, 70, 384)
    rows = GemmInput(x, *quantize_rows(x))
    assert_near(gemm_triton.multiply(rows, matrix, None), multiply(rows, matrix, None))
    assert launched == [kernel]


@pytest.mark.parametrize(
    "tokens, outputs, inputs, dtype, kernels",
    [
        (1024, 128, 64, HALF, ["_fused"]),
        (2200, 136, 72, HALF, ["_fused"]),  # a last band, strip and depth that are all partial
        (1024, 12, 64, HALF, []),
        (1024, 16, 64, torch.float32, []),
        (1, 136, 72, HALF, ["_gemv"]),
    ],
)
@pytest.mark.parametrize("activation", [SWIGLU, SQUARED_RELU])
def test_activated_linear(activation, tokens, outputs, inputs, dtype, kernels, launched):
    x = normal(tokens, inputs, dtype=dtype)
    weight = matrix_in("plain", 2 * outputs, inputs, dtype=dtype).values
    wanted = activate(F.linear(x.float(), weight.float()), activation)
    assert_near(unquantized.activated_linear(x, weight, activation), wanted)
    assert launched == kernels
