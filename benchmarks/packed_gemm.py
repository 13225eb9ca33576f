"""Check and time the INT4 and NVFP4 kernels beside BF16, on one layer of an 8B model.

python -m benchmarks.packed_gemm [TOKENS]...

Each GEMM follows a norm, as in a step, and its time includes that norm's.
"""

import sys
from functools import cache, partial

import torch

from aserve.kernels.activation.reference import SWIGLU, activate
from aserve.kernels.gemm import packed, unquantized
from aserve.kernels.gemm.packed_layout import arrange_int4, arrange_nvfp4
from aserve.kernels.gemm.reference import FP8, Matrix, dequantize
from aserve.kernels.norm.reference import Norm
from aserve.kernels.norm.triton import add_norm
from benchmarks.gpu_timer import microseconds

SHAPES = {"qkv": (6144, 4096), "o": (4096, 4096), "gate_up": (28672, 4096), "down": (4096, 14336)}
UNCACHED_BYTES = 200 << 20  # so many are read before the same weights come again
FORMS = "bf16", "int4", "awq", "nvfp4"  # "awq" is INT4 with zero points


@cache
def weights(form, shape):
    outputs, inputs = SHAPES[shape]
    if form == "bf16":
        return Matrix.plain(torch.randn(outputs, inputs, device="cuda", dtype=torch.bfloat16) / 50)
    codes = torch.randint(16, (outputs, inputs), dtype=torch.uint8, device="cuda")
    steps = 0.5 + torch.rand(outputs, inputs // 16, device="cuda")
    if form == "nvfp4":
        parts = arrange_nvfp4(codes, steps.to(FP8), steps[:, 0] / 200)
    else:
        zeros = codes % 4 + 6 if form == "awq" else 0 * codes + 8
        *parts, _ = arrange_int4(codes, steps / 200, zeros, torch.arange(inputs) // 128)
    name = "nvfp4" if form == "nvfp4" else "int4"
    return Matrix(name, *parts, torch.bfloat16, inputs=inputs, symmetric=form == "int4")


def multiply(x, matrix, gated):
    x = add_norm(x, None, Norm(x[0], 1e-5)).plain
    if matrix.packed:
        fused = partial(unquantized.activated_packed, activation=SWIGLU)
        return x, (fused if gated else packed.multiply_packed)(x, matrix)
    if gated:
        return x, unquantized.activated_linear(x, matrix.values, SWIGLU)
    return x, unquantized.linear(x, matrix.values, None)


def measure(tokens, form, shape):
    """Microseconds, and the worst error of a token."""
    matrix, gated = weights(form, shape), shape == "gate_up"
    x = torch.randn(tokens, SHAPES[shape][1], device="cuda").bfloat16()
    normed, got = multiply(x, matrix, gated)
    wanted = normed.float() @ dequantize(matrix.apply(lambda part: part[::7].contiguous())).T
    wanted = activate(wanted, SWIGLU) if gated else wanted
    error = ((got[:, ::7] - wanted).norm(dim=1) / wanted.norm(dim=1)).max().item()
    copies = [matrix.apply(torch.clone) for _ in range(2 + UNCACHED_BYTES // matrix.values.nbytes)]
    return microseconds([partial(multiply, x, each, gated) for each in copies]), error


if __name__ == "__main__":
    print(*(f"{each:>8}" for each in ("tokens", "", *SHAPES, "layer us", "error")))
    for tokens in [*map(int, sys.argv[1:])] or [1, 16, 64, 256, 1536, 4096]:
        for form in FORMS:
            times, errors = zip(*(measure(tokens, form, shape) for shape in SHAPES), strict=True)
            cells = [f"{each:8.1f}" for each in (*times, sum(times))]
            print(f"{tokens:8} {form:>8}", *cells, f"{max(errors):8.4f}", flush=True)
