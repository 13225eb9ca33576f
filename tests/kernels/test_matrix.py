import pytest
import torch

from aserve.kernels.activation.reference import SWIGLU
from aserve.kernels.activation.triton import quantize_rows
from aserve.kernels.gemm.reference import GemmInput, dequantize, quantize
from aserve.kernels.norm import reference as norm
from aserve.kernels.suite import torch_kernels, triton_kernels
from tests.kernels.cases import DEVICE, HALF, assert_near, matrix_in, normal, scattered_batch

REFERENCE, TRITON = torch_kernels(), triton_kernels()


@pytest.mark.parametrize("tokens", [1, 11, 40, 300])
@pytest.mark.parametrize("form", ["fp8", "block fp8", "fp8 weights", "nvfp4"])
def test_multiply(form, tokens):
    matrix = matrix_in(form, 144, inputs := 256 + 16 * (tokens > 16))
    x, bias = normal(tokens, inputs, dtype=HALF), normal(144, dtype=HALF)
    rows = GemmInput(x, *norm.quantize_rows(x))
    assert_near(TRITON.multiply(rows, matrix, bias), REFERENCE.multiply(rows, matrix, bias))


@pytest.mark.gpu  # the interpreter rounds to FP8 wrongly
def test_activations_are_quantized_by_token():
    x = normal(5, 2 * 1100, dtype=HALF) * torch.logspace(-3, 2, 5, device=DEVICE)[:, None].to(HALF)
    x[1] = 0
    gated = REFERENCE.activate(x.float(), SWIGLU)
    for (fp8, scales), wanted in (quantize_rows(x), x), (TRITON.activate_fp8(x, SWIGLU), gated):
        assert torch.allclose(
            fp8.float() * scales, wanted.float(), 2**-4, 1e-3 * scales.max().item()
        )
        assert fp8.float().abs().amax(1).tolist() == [448, 0, 448, 448, 448]


@pytest.mark.parametrize("blockwise", [False, True])
def test_quantizing_keeps_small_blocks_beside_large_ones(blockwise):
    weight = normal(256, 384)
    weight[128:] *= 1e-6
    matrix = quantize(weight, blockwise=blockwise)
    assert matrix.format == ("block fp8" if blockwise else "fp8")
    assert ((dequantize(matrix) - weight).norm(dim=1) < 0.04 * weight.norm(dim=1)).all()


def test_attention_reads_an_fp8_cache():
    batch, slots = scattered_batch([0, 300], [(200, 131)], 128, 2)
    cache = normal(slots, 2, 2, 64, dtype=torch.float8_e4m3fn)
    queries = normal(len(batch.slots), 4, 64, dtype=HALF)
    arguments = (cache, 0.2, None, batch)
    assert_near(TRITON.attend(queries, *arguments), REFERENCE.attend(queries.float(), *arguments))


@pytest.mark.gpu
def test_an_fp8_cache_saturates():
    batch, slots = scattered_batch([0, 40], [(14, 5)], 16, 2)
    qkv, angles = 300 * normal(7, 8 * 32, dtype=torch.float32), normal(64, 32)
    caches = normal(1, slots, 2, 2, 32).repeat(2, 1, 1, 1, 1).to(torch.float8_e4m3fn)
    for kernels, cache in zip((TRITON, REFERENCE), caches, strict=True):
        kernels.rope_write(qkv, cache, angles, None, batch)
    assert torch.equal(*caches.float()) and caches.float().max() == 448
