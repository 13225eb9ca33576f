"""DeepGEMM's Mega MoE: dispatch, both GEMMs and combine in one kernel, over peer memory."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from aserve.core.quantization import FP8_BLOCK, MX_BLOCK
from aserve.kernels.activation.reference import Activation
from aserve.kernels.deep_gemm import mxfp4
from aserve.kernels.deep_gemm.layout import quantize_blocks
from aserve.kernels.experts.reference import Choices
from aserve.kernels.gemm.reference import FP8, GemmInput, Matrix


class MegaSizes(NamedTuple):
    """In the order in which the library takes them."""

    ranks: int
    experts: int
    tokens: int  # the most on one rank
    choices: int
    hidden: int
    inner: int


class Mega(ABC):
    """All layers share its one buffer. That stays its owner's to free: no view outlives a call."""

    _scales_dtype: torch.dtype  # of the activations: one such number covers 128 inputs

    def __init__(
        self, library: Any, allocate: Callable[[int], list[Tensor]], rank: int, sizes: MegaSizes
    ) -> None:
        """`allocate` gives every rank's part of so many zeroed bytes."""
        self._library = library
        grain = int(library._C.get_token_alignment_for_mega_moe())
        sizes = sizes._replace(tokens=-(-sizes.tokens // grain) * grain)
        # What the kernel reads of the package's own buffer class, which never frees its memory.
        self._buffer = buffer = SimpleNamespace(
            group=SimpleNamespace(rank=lambda: rank),
            num_max_tokens_per_rank=sizes.tokens,
            num_experts=sizes.experts,
            num_topk=sizes.choices,
        )
        size, divide = self._lay_out(sizes)
        parts = allocate(int(size))
        buffer.buffer = own = parts[rank]
        buffer.handle = SimpleNamespace(buffer_ptrs=[part.data_ptr() for part in parts])
        offsets = [from_dlpack(view).data_ptr() - own.data_ptr() for view in divide(own)[:4]]
        dtypes = FP8, self._scales_dtype, torch.int64, torch.float32
        widths = sizes.hidden, sizes.hidden // FP8_BLOCK, sizes.choices, sizes.choices
        self._forms = list(zip(offsets, dtypes, widths, strict=True))

    @abstractmethod
    def arrange(self, gate_up: Matrix, down: Matrix) -> tuple[Matrix, Matrix]:
        """A rank's two stacks, with their `values` and `tiles` as the kernel reads them."""

    def mix_experts(
        self, x: GemmInput, choices: Choices, gate_up: Matrix, down: Matrix, activation: Activation
    ) -> Tensor:
        """Of this rank's tokens, by all ranks' experts. All must call it, with any number each."""
        assert x.plain is not None
        out = torch.empty_like(x.plain)
        self._fill(x.plain, choices)
        pairs = ((stack.values, stack.tiles) for stack in (gate_up, down))
        self._kernel(out, *pairs, self._buffer, activation_clamp=activation.limit or None)
        return out

    @property
    @abstractmethod
    def _kernel(self) -> Any: ...

    @abstractmethod
    def _lay_out(self, sizes: MegaSizes) -> Any:
        """The buffer's bytes, and the library's function that cuts it into views."""

    @abstractmethod
    def _fill(self, x: Tensor, choices: Choices) -> None: ...

    def _inputs(self, count: int) -> list[Tensor]:
        """So many rows of the buffer's FP8 activations, their scales, experts and weights."""
        own = self._buffer.buffer
        return [
            own[offset:][: count * width * dtype.itemsize].view(dtype).view(count, width)
            for offset, dtype, width in self._forms
        ]


class HopperMega(Mega):
    """It reads only block FP8, to which MXFP4 experts are widened."""

    _scales_dtype = torch.float32

    def arrange(self, gate_up: Matrix, down: Matrix) -> tuple[Matrix, Matrix]:
        if down.format == "mxfp4":
            gate_up, down = mxfp4.widen(gate_up), mxfp4.widen(down)
        pairs = ((stack.values, stack.tiles) for stack in (gate_up, down))
        (values, _), _ = self._library.transform_weights_for_mega_moe_sm90(*pairs)
        return gate_up._replace(values=values, blocks=None), down._replace(blocks=None)

    @property
    def _kernel(self) -> Any:
        return self._library.fp8_mega_moe

    def _lay_out(self, sizes: MegaSizes) -> Any:
        return self._library._C.get_symm_buffer_size_for_sm90_mega_moe(*sizes, True, "swiglu")

    def _fill(self, x: Tensor, choices: Choices) -> None:
        rows, scales, experts, shares = self._inputs(len(x))
        quantize_blocks(x, rows, scales)
        experts.copy_(choices.experts)
        shares.copy_(choices.shares)


class BlackwellMega(Mega):
    """It reads MXFP4 weights, and FP8 activations with an exponent for each 32 inputs."""

    _scales_dtype = torch.int32  # four exponents

    def arrange(self, gate_up: Matrix, down: Matrix) -> tuple[Matrix, Matrix]:
        pairs = []
        for codes, scales in map(mxfp4.as_stored, (gate_up, down)):
            experts, outputs, blocks = scales.shape
            packed = self._library.transform_sf_into_required_layout(
                scales, outputs, blocks * MX_BLOCK, (1, MX_BLOCK), experts
            )
            pairs.append((codes, from_dlpack(packed)))
        first, second = (
            Matrix("mxfp4", codes, None, None, down.dtype, True, exponents)
            for codes, exponents in self._library.transform_weights_for_mega_moe(*pairs)
        )
        return first, second

    @property
    def _kernel(self) -> Any:
        return self._library.fp8_fp4_mega_moe

    def _lay_out(self, sizes: MegaSizes) -> Any:
        native, ranks = self._library._C, sizes.ranks
        # The largest ring of tokens never wraps. Up to eight ranks, the library takes that too.
        _, ring = native.get_ring_limit_for_mega_moe(
            sizes.tokens, sizes.experts // ranks, sizes.choices, ranks
        )
        self._buffer.num_ring_tokens = int(ring)
        return native.get_symm_buffer_size_for_mega_moe(*sizes, "fp8xfp4", "swiglu", int(ring))

    def _fill(self, x: Tensor, choices: Choices) -> None:
        inputs = self._inputs(len(x))  # any further rows it would only fill with no choice
        self._library.mega_moe_pre_dispatch(x.contiguous(), *choices, *inputs, len(x), MX_BLOCK)
