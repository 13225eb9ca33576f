"""The only module that calls DeepGEMM, an optional package. It takes weights in block FP8."""

import importlib
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from aserve.core.quantization import FP8_BLOCK
from aserve.kernels.activation.reference import Activation
from aserve.kernels.deep_gemm.layout import lay_out, quantize_blocks
from aserve.kernels.experts import triton as experts_triton
from aserve.kernels.experts.reference import Choices
from aserve.kernels.gemm import triton as gemm_triton
from aserve.kernels.gemm.reference import FP8, GemmInput, Matrix

# Below these its tiles are mostly padding, and Triton's kernels win.
_FROM_TOKENS = 256
_FROM_ROWS = 64  # of an average expert


def import_deep_gemm() -> Any:
    """The package, or why it cannot be used."""
    try:
        return importlib.import_module("deep_gemm")
    except Exception as error:  # it asserts that there is a CUDA toolkit, and loads a library
        reason = f"{type(error).__name__}: {error}".partition("\n")[0]
        return f"deep_gemm does not import ({reason}); the extra aserve[deep-gemm] installs it"


class DeepGemmKernels:
    """Stand-ins for the Triton kernels of the same names. Their experts must be SwiGLU."""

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
        if choices.experts.numel() < _FROM_ROWS * len(down.values):
            return experts_triton.mix_experts(x, choices, gate_up, down, activation)
        _, counts, members = experts_triton.group_pairs(choices.experts, len(down.values))
        assert x.plain is not None and counts is not None
        owners, sources, places = lay_out(counts, members, choices.experts)

        def gemm(wide: Tensor, stack: Matrix, sources: Tensor | None) -> Tensor:
            rows = wide.new_empty(len(owners), stack.values.shape[2], dtype=FP8)
            inputs = quantize_blocks(wide, rows, _empty_scales(rows), sources)
            out = wide.new_empty(len(owners), stack.values.shape[1])
            grouped = self._library.m_grouped_fp8_gemm_nt_contiguous
            grouped(inputs, (stack.values, stack.tiles), out, owners)
            return out

        results = gemm(gemm(x.plain, gate_up, sources), down, None)
        return experts_triton.weighted_sum(results, choices, places)


class Mega:
    """Dispatch, both GEMMs and combine in one kernel. All layers share its one buffer.

    The buffer stays its owner's to free: no view of it outlives a call.
    """

    def __init__(
        self,
        library: Any,
        allocate: Callable[[int], list[Tensor]],
        *,
        rank: int,
        ranks: int,
        tokens: int,
        experts: int,
        choices: int,
        hidden: int,
        inner: int,
    ) -> None:
        """`allocate` gives every rank's part of so many zeroed bytes. `tokens` is a rank's most."""
        self._library = library
        grain = int(library._C.get_token_alignment_for_mega_moe())
        tokens = -(-tokens // grain) * grain
        size, divide = library._C.get_symm_buffer_size_for_sm90_mega_moe(
            ranks, experts, tokens, choices, hidden, inner, True, "swiglu"
        )
        parts = allocate(int(size))
        own = parts[rank]
        offsets = [from_dlpack(v).data_ptr() - own.data_ptr() for v in divide(own)[:4]]
        forms = (FP8, hidden), (torch.float32, hidden // FP8_BLOCK)
        self._inputs = [
            (offset, dtype, width)
            for offset, (dtype, width) in zip(
                offsets, (*forms, (torch.int64, choices), (torch.float32, choices)), strict=True
            )
        ]
        # What the kernel reads of the package's own buffer class, which never frees its memory.
        self._buffer = SimpleNamespace(
            buffer=own,
            handle=SimpleNamespace(buffer_ptrs=[part.data_ptr() for part in parts]),
            group=SimpleNamespace(rank=lambda: rank),
            num_max_tokens_per_rank=tokens,
            num_experts=experts,
            num_topk=choices,
        )

    def arrange(self, gate_up: Matrix, down: Matrix) -> tuple[Matrix, Matrix]:
        pairs = ((stack.values, stack.tiles) for stack in (gate_up, down))
        (values, _), _ = self._library.transform_weights_for_mega_moe_sm90(*pairs)
        return gate_up._replace(values=values, blocks=None), down._replace(blocks=None)

    def mix_experts(
        self, x: GemmInput, choices: Choices, gate_up: Matrix, down: Matrix, activation: Activation
    ) -> Tensor:
        """Of this rank's tokens, by all ranks' experts. Every rank must call it."""
        assert x.plain is not None
        count, own = len(x.plain), self._buffer.buffer
        rows, scales, experts, shares = (
            own[offset:][: count * width * dtype.itemsize].view(dtype).view(count, width)
            for offset, dtype, width in self._inputs
        )
        quantize_blocks(x.plain, rows, scales)
        experts.copy_(choices.experts)
        shares.copy_(choices.shares)
        out = torch.empty_like(x.plain)
        pairs = ((stack.values, stack.tiles) for stack in (gate_up, down))
        self._library.fp8_mega_moe(out, *pairs, self._buffer)
        return out


def _empty_scales(rows: Tensor) -> Tensor:
    """Column by column, each a whole number of 16 bytes, or DeepGEMM would copy them."""
    count, blocks = len(rows), rows.shape[1] // FP8_BLOCK
    return rows.new_empty(blocks, -(-count // 4) * 4, dtype=torch.float32).T[:count]
