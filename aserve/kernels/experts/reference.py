"""Choose each token's experts, and add up what they make of it."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from msgspec import Struct
from torch import Tensor

from aserve.kernels.activation.reference import Activation, activate
from aserve.kernels.gemm.reference import GemmInput, Matrix, multiply


class Routing(Struct, frozen=True, kw_only=True):
    """How a router's logits become a token's experts and their weights."""

    count: int
    per_token: int
    sigmoid: bool = False  # else softmax. With it comes a bias that counts only for the choice
    normalize: bool = True  # whether a token's weights add up to 1, before the scale
    scale: float = 1.0
    groups: int = 1
    groups_per_token: int = 1

    def __post_init__(self) -> None:
        size, extra = divmod(self.count, self.groups)
        if extra or self.groups_per_token > self.groups:
            raise ValueError(
                f"{self.count} experts do not make {self.groups} equal groups, of which a token "
                f"takes {self.groups_per_token}"
            )
        if self.sigmoid and size < 2:
            raise ValueError("a group is scored by its two best experts, and these have one each")
        if self.per_token > (reach := size * self.groups_per_token):
            raise ValueError(f"a token cannot take {self.per_token} of {reach} experts")


class Choices(NamedTuple):
    experts: Tensor  # [tokens, choices] of int32, none twice in a row; -1 is no choice
    shares: Tensor  # the weight of each, in float32


def route(logits: Tensor, bias: Tensor | None, rule: Routing, always: int) -> Choices:
    """Every token also takes, in full, the `always` experts that follow the routed ones."""
    logits = logits.float().nan_to_num()
    scores = logits.sigmoid() if rule.sigmoid else logits.softmax(-1)
    merits = scores if bias is None else scores + bias
    if rule.groups_per_token < rule.groups:
        grouped = merits.unflatten(1, (rule.groups, -1))
        best = grouped.topk(2 if rule.sigmoid else 1).values.sum(-1).topk(rule.groups_per_token)
        shut = torch.full_like(grouped[..., 0], -torch.inf).scatter(1, best.indices, 0.0)
        merits = (grouped + shut[..., None]).flatten(1)
    experts = merits.topk(rule.per_token).indices
    shares = scores.gather(1, experts)
    if rule.normalize:
        shares = shares / (shares.sum(-1, keepdim=True) + 1e-20)
    extra = torch.arange(rule.count, rule.count + always, device=logits.device)
    experts = torch.cat([experts, extra.expand(len(logits), -1)], dim=1)
    return Choices(experts.int(), F.pad(shares * rule.scale, (0, always), value=1.0))


def mix_experts(
    x: GemmInput,
    choices: Choices,
    gate_up: Matrix,
    down: Matrix,
    activation: Activation,
    linear: Callable[[Tensor, Tensor, Tensor | None], Tensor] = F.linear,
) -> Tensor:
    def gemm(rows: Tensor, stack: Matrix, expert: int) -> Tensor:
        bias = None if stack.bias is None else stack.bias[expert]
        if stack.format == "plain":
            return linear(rows, stack.values[expert], bias)
        return multiply(GemmInput(rows), stack.apply(lambda part: part[expert]), bias)

    assert x.plain is not None
    out = torch.zeros_like(x.plain, dtype=torch.float32)
    for expert in choices.experts[choices.experts >= 0].unique().tolist():
        tokens, place = torch.where(choices.experts == expert)
        result = gemm(activate(gemm(x.plain[tokens], gate_up, expert), activation), down, expert)
        out.index_add_(0, tokens, result * choices.shares[tokens, place, None])
    return out.to(down.dtype)
