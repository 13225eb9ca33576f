"""LoRA in two halves around a linear's GEMM: shrink the input by A, and expand the result by B.

A fused linear has several *parts*, such as Q, K and V. Each has its own A and its own columns of
the output, and one call handles all of them.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from aserve.kernels.activation.reference import Activation, activate
from aserve.kernels.gemm.reference import GemmInput

RANK_GRAIN = 16  # the least depth of a tensor core's product


class LoraStacks(NamedTuple):
    """One linear's share of the adapters on the device. Zeros pad each to the same rank."""

    a: Tensor  # [slots, parts, rank, inputs]
    b: Tensor  # [slots, outputs, rank], already scaled
    ends: tuple[int, ...]  # by part: where its outputs end


class LoraWork(NamedTuple):
    """A step's tokens, grouped by adapter into tiles."""

    order: Tensor  # the tokens' indices, sorted by slot
    tiles: Tensor  # (slot or -1 for the base model, start in `order`, tokens or 0 for padding)
    height: int  # the most tokens of a tile


def lora_input(x: GemmInput) -> tuple[Tensor, Tensor | None]:
    """Where the GEMM takes FP8, the norm before it has written nothing else."""
    values, scales = (x.fp8, x.scales) if x.plain is None else (x.plain, None)
    assert values is not None
    return values, scales


def lora_shrink(x: GemmInput, stacks: LoraStacks, work: LoraWork) -> Tensor:
    """[tokens, parts * rank], defined for the tokens that have an adapter."""
    values, scales = lora_input(x)
    wide = values.float() if scales is None else values.float() * scales
    shrunk = wide.new_empty(len(wide), stacks.a[0, ..., 0].numel())
    for slot, start, count in work.tiles.tolist():
        if slot >= 0:
            tokens = work.order[start : start + count]
            shrunk[tokens] = F.linear(wide[tokens], stacks.a[slot].flatten(0, 1).float())
    return shrunk


def lora_expand(
    out: Tensor, shrunk: Tensor, stacks: LoraStacks, work: LoraWork, activation: Activation | None
) -> Tensor:
    """Add to the GEMM's output, which may be overwritten, and activate the sum."""
    for slot, start, count in work.tiles.tolist():
        if slot >= 0:
            tokens = work.order[start : start + count]
            parts = shrunk[tokens].chunk(len(stacks.ends), dim=1)
            weights = stacks.b[slot].float().tensor_split(stacks.ends[:-1])
            out[tokens] += torch.cat([*map(F.linear, parts, weights)], dim=1)
    return out if activation is None else activate(out, activation)
