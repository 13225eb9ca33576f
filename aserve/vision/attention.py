"""Attention for transformers' vision layers, in a form that one CUDA graph serves many images."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface

from aserve.vision.tower import Tower

_NAME = "aserve_vision"
# cuDNN plans anew for every shape, which takes longer than most images do.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def take_over_attention(tower: Tower) -> None:
    for module in (each for layer in tower.layers for each in layer.modules()):
        if hasattr(module, "config"):
            module.config._attn_implementation, module.aserve_tower = _NAME, tower


def attend(q: Tensor, k: Tensor, v: Tensor, scale: float, bounds: Tensor | None) -> Tensor:
    """From [tiles, heads, patches, head size] to [tiles, patches, heads, head size].

    `bounds` is `Tower.bounds`. What the padding gets is undefined, and reaches no real patch.
    """
    _, heads, patches, _ = q.shape
    if bounds is not None and _flash_takes(q):
        packed = (each[0].transpose(0, 1) for each in (q, k, v))
        out: Tensor = torch.ops.aten._flash_attention_forward(
            *packed, bounds, bounds, patches, patches, 0.0, False, False, scale=scale
        )[0]
        return out[None]
    real = None if bounds is None else torch.arange(patches, device=q.device)[None] < bounds[1]
    with sdpa_kernel(_BACKENDS):
        out = F.scaled_dot_product_attention(
            q, k, v, real, scale=scale, enable_gqa=k.shape[1] != heads
        )
    return out.transpose(1, 2)


def _flash_takes(q: Tensor) -> bool:
    fits = q.is_cuda and q.dtype != torch.float32 and q.shape[-1] % 8 == 0
    return fits and torch.cuda.get_device_capability(q.device) >= (8, 0)


def _attend_by_module(
    module: Any, q: Tensor, k: Tensor, v: Tensor, *mask: Any, scaling: float, **settings: Any
) -> tuple[Tensor, None]:
    return attend(q, k, v, scaling, module.aserve_tower.bounds), None


AttentionInterface.register(_NAME, _attend_by_module)
