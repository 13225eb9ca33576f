"""The kernels that one engine runs, chosen once for its device."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from aserve.core.expert_config import ExpertConfig
from aserve.kernels.activation import reference as activation
from aserve.kernels.attention import reference as attention
from aserve.kernels.batch import Batch
from aserve.kernels.experts import reference as experts
from aserve.kernels.gemm import reference as matrix
from aserve.kernels.gemm.cpu import WideningLinear, pack, packed_linear
from aserve.kernels.gemm.reference import GemmInput, Matrix
from aserve.kernels.latent_attention import reference as latent
from aserve.kernels.norm import reference as norm
from aserve.kernels.rope import reference as rope
from aserve.kernels.sampling import reference as sampling


@dataclass(frozen=True, slots=True)
class Kernels:
    name: str
    linear: Callable[[Tensor, Tensor, Tensor | None], Tensor]
    add_norm: Callable[[Tensor, Tensor | None, norm.Norm], norm.Normed]
    silu_mul: Callable[[Tensor], Tensor]
    rope_write: Callable[[Tensor, Tensor, Tensor, rope.HeadNorms | None, Batch], Tensor]
    attend: Callable[[Tensor, Tensor, float, int | None, Batch], Tensor]
    sample: Callable[[Tensor, Tensor, Tensor, sampling.SamplingState, Tensor], None]
    multiply: Callable[[GemmInput, Matrix, Tensor | None], Tensor]
    silu_mul_fp8: Callable[[Tensor], tuple[Tensor, Tensor]]
    attend_latent: Callable[[Tensor, Tensor, Tensor, Tensor, latent.Latent, Batch], Tensor]
    route: Callable[[Tensor, Tensor | None, ExpertConfig, int], experts.Choices]
    mix_experts: Callable[[GemmInput, experts.Choices, Matrix, Matrix], Tensor]
    gated_linear: Callable[[Tensor, Tensor], Tensor] | None = None  # `linear`, then `silu_mul`
    pack: Callable[[Tensor], Tensor] = lambda weight: weight  # for `linear`, once
    tiled: bool = False  # whether the products want `Matrix.tiles`
    # Where `mix_experts` reaches other ranks' experts by itself: what it needs done to the weights.
    arrange_mega: Callable[[Matrix, Matrix], tuple[Matrix, Matrix]] | None = None


def choose_kernels(device: torch.device, dtype: torch.dtype, *, compiled: bool) -> Kernels:
    kernels = triton_kernels() if device.type == "cuda" else torch_kernels()
    if compiled:  # Inductor writes its own from the references
        return replace(
            kernels,
            name=f"{kernels.name}+inductor",
            linear=F.linear,
            gated_linear=None,
            add_norm=norm.add_norm,
            silu_mul=activation.silu_mul,
            silu_mul_fp8=activation.silu_mul_fp8,
            multiply=torch.compiler.disable(kernels.multiply),
        )
    if device.type == "cuda" or dtype == torch.float32:
        return kernels
    if dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported():
        return replace(kernels, name="torch+onednn", linear=packed_linear, pack=pack)
    linear = WideningLinear()
    mix_experts = partial(experts.mix_experts, linear=linear)
    return replace(kernels, name="torch+widening", linear=linear, mix_experts=mix_experts)


def torch_kernels() -> Kernels:
    return Kernels(
        "torch", F.linear, norm.add_norm, activation.silu_mul, rope.rope_write, attention.attend,
        sampling.sample, matrix.multiply, activation.silu_mul_fp8, latent.attend_latent,
        experts.route, experts.mix_experts,
    )  # fmt: skip


def triton_kernels() -> Kernels:
    from aserve.kernels.activation.triton import silu_mul, silu_mul_fp8
    from aserve.kernels.attention.triton import attend
    from aserve.kernels.experts.triton import mix_experts, route
    from aserve.kernels.gemm.triton import multiply
    from aserve.kernels.gemm.unquantized import gated_linear, linear
    from aserve.kernels.latent_attention.triton import attend_latent
    from aserve.kernels.norm.triton import add_norm
    from aserve.kernels.rope.triton import rope_write
    from aserve.kernels.sampling.triton import sample

    return Kernels(
        "triton", linear, add_norm, silu_mul, rope_write, attend, sample, multiply, silu_mul_fp8,
        attend_latent, route, mix_experts, gated_linear,
    )  # fmt: skip
