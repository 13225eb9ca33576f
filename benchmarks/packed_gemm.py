"""Check and time tilings of the INT4 and NVFP4 kernels on one layer of an 8B model, in about 30 s.

python -m benchmarks.packed_gemm [TOKENS]...

Each GEMM follows a norm, as in a step, and its time includes that norm's. The best tiling of each
column belongs in the tables of aserve/kernels/gemm/: int4_gemv.py, packed.py and unpack.py.
"""

import multiprocessing
import sys
import time
from contextlib import nullcontext
from functools import cache, partial
from unittest.mock import patch

import torch

from aserve.kernels.activation.reference import SWIGLU, activate
from aserve.kernels.gemm import int4_gemv, packed, unpack, unquantized
from aserve.kernels.gemm.packed_layout import arrange_int4, arrange_nvfp4
from aserve.kernels.gemm.reference import FP8, Matrix, dequantize
from aserve.kernels.norm.reference import Norm
from aserve.kernels.norm.triton import add_norm
from benchmarks.gpu_timer import microseconds

SHAPES = {"qkv": (6144, 4096), "o": (4096, 4096), "gate_up": (28672, 4096), "down": (4096, 14336)}
UNCACHED_BYTES = 200 << 20  # so many are read before the same weights come again
COMPILE_SECONDS = 22  # candidates that are not ready by then are left out
G, T = int4_gemv.GemvTiling, packed.PackedTiling
# A name runs that format with today's tables. A plain tuple is a tiling of the widening kernel.
CANDIDATES = {
    1: [G(8, 4), G(8, 4, 512), G(16, 4), G(16, 4, 256), G(8, 2), G(16, 2), G(8, 1), G(4, 4)],
    8: [T(16, 64, 256, 4, 4, 2), T(16, 64, 128, 4, 6, 6), T(16, 128, 256, 4, 3, 2)],
    64: [
        "awq",
        T(64, 128, 128, 4, 4, 1, True), T(64, 128, 128, 8, 4, 2, True),
        T(64, 256, 128, 8, 4, 1, True), T(64, 64, 128, 4, 3, 3, True), T(64, 128, 128, 4, 3, 3),
    ],
    256: [
        T(128, 128, 64, 4, 5, 1, True), T(128, 256, 128, 8, 4, 1, True),
        T(128, 128, 128, 8, 4, 1, True), T(256, 128, 128, 8, 3, 1, True),
        T(256, 128, 64, 8, 5, 1, True), T(256, 64, 64, 4, 3, 2, True), unpack.WIDENED,
    ],
    512: [unpack.WIDENED],
    4096: [(8, 512, 4), (4, 2048, 4), (32, 128, 4)],
}  # fmt: skip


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


def using(candidate):
    if isinstance(candidate, G):
        return patch.dict(int4_gemv.TILINGS, dict.fromkeys(int4_gemv.TILINGS, candidate))
    if isinstance(candidate, T):
        return patch.object(packed, "_choose_tiling", lambda *_: candidate)
    return (
        nullcontext() if isinstance(candidate, str) else patch.object(unpack, "WIDENED", candidate)
    )


def multiply(x, matrix, shape, candidate):
    x = add_norm(x, None, Norm(x[0], 1e-5)).plain
    with using(candidate):
        if candidate == "bf16" or type(candidate) is tuple:
            wide = matrix.values if candidate == "bf16" else unpack.widen(matrix, x.dtype)
            if shape == "gate_up":
                return x, unquantized.activated_linear(x, wide, SWIGLU)
            return x, unquantized.linear(x, wide, None)
        if shape == "gate_up":
            return x, unquantized.activated_packed(x, matrix, SWIGLU)
        return x, packed.multiply_packed(x, matrix)


def operands(tokens, candidate, shape):
    x = torch.randn(tokens, SHAPES[shape][1], device="cuda").bfloat16()
    return x, weights(candidate if isinstance(candidate, str) else "int4", shape)


def check(tokens, candidate):
    """The worst error of a token. It runs in a child, which leaves its kernels in the cache."""
    worst = []
    for shape in SHAPES:
        x, matrix = operands(tokens, candidate, shape)
        x, got = multiply(x, matrix, shape, candidate)
        wanted = x[-256:].float() @ dequantize(matrix.apply(lambda part: part[::7].contiguous())).T
        wanted = activate(wanted, SWIGLU) if shape == "gate_up" else wanted
        worst.append(((got[-256:, ::7] - wanted).norm(dim=1) / wanted.norm(dim=1)).max())
    return torch.stack(worst).max().item()


def main(sizes):
    cases = [(n, each) for n in sizes for each in ("bf16", "int4", "nvfp4", *CANDIDATES.get(n, ()))]
    errors, end = {}, time.monotonic() + COMPILE_SECONDS
    with multiprocessing.get_context("fork").Pool(12) as pool:
        urgent = sorted(range(len(cases)), key=lambda at: cases[at][1] not in ("int4", "bf16"))
        for at, result in [(at, pool.apply_async(check, cases[at])) for at in urgent]:
            try:
                errors[at] = result.get(max(end - time.monotonic(), 0))
            except Exception as error:
                print("left out:", *cases[at], repr(error)[-200:])
    print(f"{'tokens':>6} {'':42}", *(f"{each:>8}" for each in (*SHAPES, "layer us", "error")))
    for at, (tokens, candidate) in enumerate(cases):
        if at not in errors:
            continue
        times = []
        for shape in SHAPES:
            x, matrix = operands(tokens, candidate, shape)
            count = 3 if tokens > 512 else 2 + UNCACHED_BYTES // matrix.values.nbytes
            copies = [matrix.apply(torch.clone) for _ in range(count)]
            calls = [partial(multiply, x, each, shape, candidate) for each in copies]
            times.append(microseconds(calls))
        label = candidate if isinstance(candidate, str) else str(tuple(candidate))
        label = "widen " * (type(candidate) is tuple) + label
        cells = [f"{each:8.1f}" for each in (*times, sum(times))]
        verdict = "" if errors[at] < 0.02 else "WRONG"
        print(f"{tokens:6} {label:42}", *cells, f"{errors[at]:8.4f}", verdict, flush=True)


if __name__ == "__main__":
    main([*map(int, sys.argv[1:])] or [*CANDIDATES])
