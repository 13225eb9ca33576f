"""The GEMMs of DeepGEMM, an optional package. They take weights in block FP8."""

import importlib
from typing import Any

import torch
from torch import Tensor

from aserve.core.quantization import FP8_BLOCK
from aserve.kernels.activation.reference import SWIGLU, Activation
from aserve.kernels.deep_gemm import indexer
from aserve.kernels.deep_gemm.layout import lay_out, quantize_blocks
from aserve.kernels.experts import triton as experts_triton
from aserve.kernels.experts.reference import Choices
from aserve.kernels.gemm import triton as gemm_triton
from aserve.kernels.gemm.reference import FP8, GemmInput, Matrix
from aserve.kernels.indexer import triton as indexer_triton
from aserve.kernels.vector_cache.reference import VectorCache

# Below these, Triton's kernels win on an H100: see `benchmarks.deep_gemm`.
_FROM_TOKENS = 64
_FROM_ROWS = 128  # of an average expert
_INDEXED_FROM = 257  # tokens. A smaller step may well hold only decodes, which it does not score


def import_deep_gemm() -> Any:
    """The package, or why it cannot be used."""
    try:
        return importlib.import_module("deep_gemm")
    except Exception as error:  # it asserts that there is a CUDA toolkit, and loads a library
        reason = f"{type(error).__name__}: {error}".partition("\n")[0]
        return f"deep_gemm does not import ({reason}); aserve's extra deep-gemm installs it"


def is_swiglu(activation: Activation) -> bool:
    """Whether it is plain SwiGLU but for a clamp, which is all that DeepGEMM's experts compute."""
    return activation in (SWIGLU, Activation("clamped swiglu", limit=activation.limit))


class DeepGemmKernels:
    """Stand-ins for the Triton kernels of the same names. Their experts must be `is_swiglu`."""

    def __init__(self, library: Any) -> None:
        self._library = library

    def multiply(self, x: GemmInput, matrix: Matrix, bias: Tensor | None) -> Tensor:
        rows, by_token = gemm_triton.operands(x, matrix)
        if matrix.tiles is None or by_token is None or len(rows) < _FROM_TOKENS:
            return gemm_triton.multiply(x._replace(fp8=rows, scales=by_token), matrix, bias)
        out = rows.new_empty(len(rows), len(matrix.values), dtype=matrix.dtype)
        scales = _empty_scales(rows).copy_(by_token)
        self._library.fp8_gemm_nt((rows, scales), (matrix.values, matrix.tiles), out)
        return out if bias is None else out.add_(bias)

    def mix_experts(
        self, x: GemmInput, choices: Choices, gate_up: Matrix, down: Matrix, activation: Activation
    ) -> Tensor:
        if down.format == "mxfp4" or choices.experts.numel() < _FROM_ROWS * len(down.values):
            return experts_triton.mix_experts(x, choices, gate_up, down, activation)
        _, counts, members = experts_triton.group_pairs(choices.experts, len(down.values))
        assert x.plain is not None and counts is not None
        owners, sources, places = lay_out(counts, members, choices.experts)

        def gemm(wide: Tensor, stack: Matrix, sources: Tensor | None) -> Tensor:
            rows = wide.new_empty(len(owners), stack.values.shape[2], dtype=FP8)
            inputs = quantize_blocks(wide, rows, _empty_scales(rows), sources, activation.limit)
            out = wide.new_empty(len(owners), stack.values.shape[1])
            grouped = self._library.m_grouped_fp8_gemm_nt_contiguous
            grouped(inputs, (stack.values, stack.tiles), out, owners)
            return out

        results = gemm(gemm(x.plain, gate_up, sources), down, None)
        return experts_triton.weighted_sum(results, choices, places)

    def choose_entries(
        self, queries: Tensor, weights: Tensor, keys: VectorCache, most: int
    ) -> Tensor:
        scorer = None
        if len(queries) >= _INDEXED_FROM and indexer.fits(queries):
            scorer = indexer.prepare(self._library, queries, weights, keys, most)
        return indexer_triton.choose_entries(queries, weights, keys, most, scorer)


def _empty_scales(rows: Tensor) -> Tensor:
    """Column by column, each a whole number of 16 bytes, or DeepGEMM would copy them."""
    count, blocks = len(rows), rows.shape[1] // FP8_BLOCK
    return rows.new_empty(blocks, -(-count // 4) * 4, dtype=torch.float32).T[:count]
