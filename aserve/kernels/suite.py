"""The kernels that one engine runs, chosen once for its device."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from aserve.kernels.activation import reference as activation
from aserve.kernels.activation.reference import Activation
from aserve.kernels.attention.reference import Softmax
from aserve.kernels.batch import AttentionMetadata, StateCache, StateMetadata
from aserve.kernels.convolution.reference import Convolution
from aserve.kernels.drafts.reference import RoundLayout, Samples
from aserve.kernels.experts import reference as experts
from aserve.kernels.gated_norm.reference import GatedNorm
from aserve.kernels.gemm.cpu import WideningLinear
from aserve.kernels.gemm.reference import GemmInput, Matrix
from aserve.kernels.hardware import GLUON_RELEASE, HOPPER, capability, runs_gluon
from aserve.kernels.hyper_connection.reference import Mixing, Streams
from aserve.kernels.latent_attention.reference import Latent
from aserve.kernels.lora.reference import LoraStacks, LoraWork
from aserve.kernels.norm import reference as norm
from aserve.kernels.recurrence.reference import Recurrence
from aserve.kernels.rope.reference import HeadNorms
from aserve.kernels.sampling.reference import SamplingState
from aserve.kernels.sparse_attention.reference import Context, Heads
from aserve.kernels.step_layout.reference import RowTables, StepLayout
from aserve.kernels.vector_cache.reference import Transform, VectorCache

# By folder: the functions that its `reference.py` and its `triton.py` both define.
_OPERATIONS = {
    "activation": ("activate", "activate_fp8", "sigmoid_gate"),
    "attention": ("attend",),
    "block_diagonal": ("multiply_by_group",),
    "compressor": ("compress",),
    "convolution": ("convolve",),
    "drafts": ("accept_drafts", "propose_ngrams", "begin_round", "join_norms", "add_markov_bias"),
    "experts": ("mix_experts",),
    "gated_norm": ("gated_norm",),
    "gemm": ("multiply",),
    "hyper_connection": ("collapse_streams", "expand_streams"),
    "indexer": ("choose_entries",),
    "latent_attention": ("attend_latent",),
    "lora": ("lora_shrink", "lora_expand"),
    "norm": ("add_norm",),
    "recurrence": ("recur",),
    "rope": ("rope_write", "rope_queries"),
    "routing": ("route", "route_by_id"),
    "sampling": ("sample",),
    "sparse_attention": ("attend_sparse",),
    "step_layout": ("lay_out_step",),
    "vector_cache": ("transform_heads", "write_vectors"),
}


class FewTokens(NamedTuple):
    """Kernels that each do the work of several, for steps whose time goes to launches."""

    fits_gemv: Callable[[Tensor, Matrix], bool]
    gemv: Callable[[GemmInput, Matrix, Tensor | None, Activation | None], Tensor]
    fits_gemm: Callable[[Tensor, Matrix], bool]
    gemm: Callable[[GemmInput, Matrix, Tensor | None, Activation], Tensor]  # and the activation
    attend: Callable[..., Tensor]  # `rope_write` and `attend`
    fits_experts: Callable[[Tensor, experts.Choices, Matrix, Matrix], bool]
    mix_experts: Callable[[Tensor, experts.Choices, Matrix, Matrix, Activation, int], Tensor]


@dataclass(frozen=True, slots=True, kw_only=True)
class Kernels:
    name: str
    details: dict[str, str] = field(default_factory=dict)  # for /status, beside the name
    lay_out_step: Callable[[Tensor, Tensor, RowTables, StepLayout], None]
    linear: Callable[[Tensor, Tensor, Tensor | None], Tensor]  # with unquantized weights
    multiply: Callable[[GemmInput, Matrix, Tensor | None], Tensor]  # with weights of any format
    multiply_by_group: Callable[[Tensor, Matrix], Tensor]
    lora_shrink: Callable[[GemmInput, LoraStacks, LoraWork], Tensor]
    lora_expand: Callable[[Tensor, Tensor, LoraStacks, LoraWork, Activation | None], Tensor]
    add_norm: Callable[[Tensor, Tensor | None, norm.Norm], norm.Normed]
    activate: Callable[[Tensor, Activation], Tensor]
    activate_fp8: Callable[[Tensor, Activation], tuple[Tensor, Tensor]]
    sigmoid_gate: Callable[[Tensor, Tensor], Tensor]
    rope_write: Callable[
        [Tensor, Tensor, Tensor | None, HeadNorms | None, AttentionMetadata, Tensor | None], Tensor
    ]
    rope_queries: Callable[[Tensor, Tensor, HeadNorms, AttentionMetadata], Tensor]
    attend: Callable[[Tensor, Tensor, float, int | None, AttentionMetadata, Softmax | None], Tensor]
    attend_latent: Callable[[Tensor, Tensor, Tensor, Tensor, Latent, AttentionMetadata], Tensor]
    transform_heads: Callable[[Tensor, Transform, AttentionMetadata], Tensor]
    write_vectors: Callable[[Tensor, Transform, VectorCache], None]
    compress: Callable[[Tensor, VectorCache, Tensor, Transform, VectorCache], None]
    choose_entries: Callable[[Tensor, Tensor, VectorCache, int], Tensor]
    attend_sparse: Callable[[Tensor, list[Context], Heads], Tensor]
    collapse_streams: Callable[[Streams, Mixing, norm.Norm], tuple[norm.Normed, Streams]]
    expand_streams: Callable[[Streams], Tensor]
    convolve: Callable[[Tensor, Tensor, Convolution, StateCache, StateMetadata], Tensor]
    recur: Callable[[Tensor, Recurrence, StateCache, StateMetadata], Tensor]
    gated_norm: Callable[[Tensor, Tensor, GatedNorm], Tensor]
    route: Callable[[Tensor, Tensor | None, experts.Routing, int], experts.Choices]
    route_by_id: Callable[[Tensor, Tensor, Tensor, experts.Routing, int], experts.Choices]
    mix_experts: Callable[[GemmInput, experts.Choices, Matrix, Matrix, Activation], Tensor]
    sample: Callable[[Tensor, Tensor, Tensor, SamplingState, Tensor, Tensor | None], None]
    accept_drafts: Callable[[Samples, Tensor, Tensor, RowTables, SamplingState], None]
    propose_ngrams: Callable[[Samples, Tensor, RowTables, Tensor, Tensor], None]
    begin_round: Callable[[Tensor, Tensor, Tensor, Tensor, RoundLayout], None]
    join_norms: Callable[[Tensor, Tensor, Tensor, Tensor, float], Tensor]
    add_markov_bias: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
    activated_linear: Callable[[Tensor, Tensor, Activation], Tensor] | None = None  # the two fused
    activated_packed: Callable[[Tensor, Matrix, Activation], Tensor] | None = None
    few_tokens: FewTokens | None = None
    pack: Callable[[Tensor], Tensor] = lambda weight: weight  # prepares a weight for `linear`
    needs_tile_scales: bool = False  # whether the GEMMs read `Matrix.tiles`
    # Set for Mega MoE, whose `mix_experts` also dispatches: it rearranges the two expert stacks.
    arrange_mega: Callable[[Matrix, Matrix], tuple[Matrix, Matrix]] | None = None


def choose_kernels(device: torch.device, dtype: torch.dtype, *, compiled: bool) -> Kernels:
    kernels = triton_kernels() if device.type == "cuda" else torch_kernels()
    if capability(device) == HOPPER:
        gluon = "on" if runs_gluon(device) else f"off (they need Triton {GLUON_RELEASE})"
        kernels = replace(kernels, details={"hopper_kernels": gluon})
    if compiled:  # Inductor generates its own kernels from the references
        return replace(
            kernels,
            name=f"{kernels.name}+inductor",
            linear=F.linear,
            activated_linear=None,
            activated_packed=None,
            few_tokens=None,
            add_norm=norm.add_norm,
            activate=activation.activate,
            activate_fp8=activation.activate_fp8,
            sigmoid_gate=activation.sigmoid_gate,
            multiply=torch.compiler.disable(kernels.multiply),
        )
    if device.type == "cuda" or dtype == torch.float32:
        return kernels
    if dtype == torch.bfloat16:
        return _numba_kernels(kernels)
    linear = WideningLinear()
    mix_experts = partial(experts.mix_experts, linear=linear)
    return replace(kernels, name="torch+widening", linear=linear, mix_experts=mix_experts)


def _numba_kernels(kernels: Kernels) -> Kernels:
    """For BF16 on a CPU. The name says how the GEMMs of many tokens take their weights."""
    from aserve.kernels.activation.numba import activate
    from aserve.kernels.attention.numba import attend
    from aserve.kernels.gemm.numba import PackedLinear, few_tokens_or
    from aserve.kernels.gemm.numba_tiles import tiled_linear
    from aserve.kernels.norm.numba import add_norm
    from aserve.kernels.rope.numba import rope_write
    from aserve.kernels.sampling.numba import sample

    details = {"decode_kernels": "numba"}
    if torch.cpu._is_avx512_bf16_supported():
        packed, unpacked = PackedLinear(), few_tokens_or(F.linear, 8)
        kernels = replace(kernels, name="torch+onednn", linear=packed, pack=packed.pack)
    else:
        if torch.backends.cpu.get_cpu_capability() == "AVX2":  # whose registers the tiles fill
            unpacked, details["prefill_gemm"] = few_tokens_or(tiled_linear, 8), "numba"
        else:
            unpacked = few_tokens_or(WideningLinear(), 16)
        kernels = replace(kernels, name="torch+widening", linear=unpacked)
    return replace(
        kernels,
        details=details,
        mix_experts=partial(experts.mix_experts, linear=unpacked),
        activate=activate,
        add_norm=add_norm,
        rope_write=rope_write,
        attend=attend,
        sample=sample,
    )


def torch_kernels() -> Kernels:
    return Kernels(name="torch", linear=F.linear, **_implementations("reference"))


def triton_kernels() -> Kernels:
    from aserve.kernels.attention.lone_token import attend_lone
    from aserve.kernels.experts.gemv import fits_lone, mix_lone
    from aserve.kernels.gemm.ring_tiling import fits_ring_gemm
    from aserve.kernels.gemm.triton import fits_fused_gemv, fused_gemm, fused_gemv
    from aserve.kernels.gemm.unquantized import activated_linear, activated_packed, linear

    shared = _implementations("triton")
    shared["activated_packed"] = activated_packed
    linears = fits_fused_gemv, fused_gemv, fits_ring_gemm, fused_gemm
    shared["few_tokens"] = FewTokens(*linears, attend_lone, fits_lone, mix_lone)
    return Kernels(name="triton", linear=linear, activated_linear=activated_linear, **shared)


def _implementations(module: str) -> dict[str, Any]:
    return {
        name: getattr(import_module(f"aserve.kernels.{folder}.{module}"), name)
        for folder, names in _OPERATIONS.items()
        for name in names
    }
