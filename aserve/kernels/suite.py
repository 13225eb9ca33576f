"""The kernels that one engine runs, chosen once for its device."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from aserve.kernels import activation, attention, norm, rope, sampling
from aserve.kernels.batch import Batch
from aserve.kernels.linear import WideningLinear


@dataclass(frozen=True, slots=True)
class Kernels:
    name: str
    linear: Callable[[Tensor, Tensor, Tensor | None], Tensor]
    add_norm: Callable[[Tensor, Tensor | None, norm.Norm], norm.Normed]
    silu_mul: Callable[[Tensor], Tensor]
    rope_write: Callable[[Tensor, Tensor, Tensor, rope.HeadNorms | None, Batch], Tensor]
    attend: Callable[[Tensor, Tensor, float, int | None, Batch], Tensor]
    sample: Callable[[Tensor, Tensor, Tensor, sampling.SamplingState, Tensor], None]


def choose_kernels(device: torch.device, dtype: torch.dtype, *, compiled: bool) -> Kernels:
    kernels = triton_kernels() if device.type == "cuda" else torch_kernels()
    if compiled:  # Inductor writes its own from the references
        name = f"{kernels.name}+inductor"
        return replace(kernels, name=name, add_norm=norm.add_norm, silu_mul=activation.silu_mul)
    if device.type == "cpu" and not _cpu_multiplies(dtype):
        return replace(kernels, name="torch+widening", linear=WideningLinear())
    return kernels


def torch_kernels() -> Kernels:
    return Kernels(
        "torch", F.linear, norm.add_norm, activation.silu_mul, rope.rope_write, attention.attend,
        sampling.sample,
    )  # fmt: skip


def triton_kernels() -> Kernels:
    from aserve.kernels.activation_triton import silu_mul
    from aserve.kernels.attention_triton import attend
    from aserve.kernels.norm_triton import add_norm
    from aserve.kernels.rope_triton import rope_write
    from aserve.kernels.sampling_triton import sample

    return Kernels("triton", F.linear, add_norm, silu_mul, rope_write, attend, sample)


def _cpu_multiplies(dtype: torch.dtype) -> bool:
    if dtype == torch.bfloat16:
        return bool(torch.cpu._is_avx512_bf16_supported())
    return dtype == torch.float32
