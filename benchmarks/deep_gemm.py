"""DeepGEMM against the other kernels, in microseconds, with the layout changes that it needs.

python -m benchmarks.deep_gemm
"""

from functools import cache, partial

import torch

from aserve.kernels.activation.reference import SWIGLU
from aserve.kernels.activation.triton import quantize_rows
from aserve.kernels.deep_gemm import backend
from aserve.kernels.deep_gemm.mega import HopperMega, MegaSizes
from aserve.kernels.experts.reference import Choices
from aserve.kernels.gemm.reference import FP8, GemmInput, Matrix
from aserve.kernels.suite import triton_kernels
from aserve.kernels.vector_cache.reference import VectorCache
from benchmarks.gpu_timer import microseconds
from tests.kernels.cases import normal, scattered_batch

TOKENS = 1, 8, 64, 128, 256, 512, 1024, 4096, 8192
LINEARS = {  # a layer's outputs and inputs
    "moe-16b": [(3648, 2048), (2048, 2048), (5632, 2048), (2048, 2816)],
    "V4 Flash": [(1536, 4096), (32768, 1024), (4096, 8192), (4096, 4096), (4096, 2048)],
    "dense-8b": [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)],
}
EXPERTS = {"moe-16b": (64, 2048, 1408), "V4 Flash": (256, 4096, 2048)}  # count, hidden, inner
CHOICES = 6
CONTEXTS = 8192, 32768, 131072  # of the indexer, whose keys stand for four tokens each

backend._FROM_TOKENS = backend._FROM_ROWS = backend._INDEXED_FROM = 0
LIBRARY = backend.import_deep_gemm()
TRITON, DEEP = triton_kernels(), backend.DeepGemmKernels(LIBRARY)


@cache
def matrix(form, *shape, copy=0):
    *experts, outputs, inputs = shape
    scales = torch.full(shape[:-1], inputs**-0.5, device="cuda")
    if form == "mxfp4":
        words = torch.randint(1 << 31, (*shape[:-1], inputs // 8), dtype=torch.int32, device="cuda")
        exponents = words.new_full((*shape[:-1], -(-inputs // 32)), 253, dtype=torch.uint8)
        exponents = torch.nn.functional.pad(exponents, (0, -exponents.shape[-1] % 4))
        return Matrix(form, words, scales, exponents.view(torch.int32), torch.bfloat16)
    values = normal(outputs, inputs, dtype=FP8).repeat(*experts, 1, 1)
    if form == "fp8":
        return Matrix(form, values, scales, None, torch.bfloat16, True)
    blocks = scales[..., None].repeat_interleave(inputs // 128, -1)
    tiles = blocks[..., ::128, :].contiguous()
    return Matrix(form, values, None, blocks, torch.bfloat16, True, tiles)


def linears(kernels, form, shapes, tokens):
    inputs = [GemmInput(None, *quantize_rows(normal(tokens, k).bfloat16())) for _, k in shapes]

    def layer(copy):
        for x, shape in zip(inputs, shapes, strict=True):
            kernels.multiply(x, matrix(form, *shape, copy=copy), None)

    return [partial(layer, copy) for copy in range(4)]


@cache
def mega(count, hidden, inner):
    sizes = MegaSizes(1, count, max(TOKENS), CHOICES, hidden, inner)
    return HopperMega(
        LIBRARY, lambda n: [torch.zeros(n, dtype=torch.int8, device="cuda")], 0, sizes
    )


def experts(kernels, form, sizes, tokens):
    count, hidden, inner = sizes
    kernels, x = kernels or mega(*sizes), normal(tokens, hidden).bfloat16()
    x = GemmInput(x, *quantize_rows(x))
    stacks = matrix(form, count, 2 * inner, hidden), matrix(form, count, hidden, inner)
    calls = []
    for _ in range(4 if tokens < 64 else 1):
        shares, chosen = torch.rand(tokens, count, device="cuda").topk(CHOICES)
        calls.append(
            partial(kernels.mix_experts, x, Choices(chosen.int(), shares), *stacks, SWIGLU)
        )
    return calls


def indexer(kernels, context, tokens):
    metadata, _ = scattered_batch([], [(context - tokens, tokens)], 128, 1)
    metadata.rows = torch.zeros_like(metadata.positions)
    keys = VectorCache(normal(metadata.page_table.numel(), 32, 128).bfloat16(), 4, metadata)
    queries, weights = normal(tokens, 64, 128).bfloat16(), normal(tokens, 64).bfloat16()
    return [partial(kernels.choose_entries, queries, weights, keys, 512)]


def contests():
    """Each line's name, and what makes its calls for a number of tokens."""
    both = {"Triton": TRITON, "DeepGEMM": DEEP}
    for model, shapes in LINEARS.items():
        for name, kernels in both.items():
            yield f"{model} linears, {name}", partial(linears, kernels, "block fp8", shapes)
    yield "dense-8b linears, FP8 by output", partial(linears, TRITON, "fp8", LINEARS["dense-8b"])
    for model, sizes in EXPERTS.items():
        for name, kernels in both.items():
            yield f"{model} experts, {name}", partial(experts, kernels, "block fp8", sizes)
    yield "V4 Flash experts, mega", partial(experts, None, "block fp8", EXPERTS["V4 Flash"])
    yield "V4 Flash experts, MXFP4", partial(experts, TRITON, "mxfp4", EXPERTS["V4 Flash"])
    for context in CONTEXTS:
        for name, kernels in both.items():
            yield f"indexer at {context}, {name}", partial(indexer, kernels, context)


if __name__ == "__main__":
    print(f"{'tokens':34}", *(f"{tokens:7}" for tokens in TOKENS))
    for name, calls in contests():
        print(f"{name:34}", *(f"{microseconds(calls(n)):7.0f}" for n in TOKENS), flush=True)
