"""Add up what each token's experts make of it."""

from collections.abc import Callable
from typing import Literal, NamedTuple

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
    # With any but softmax comes a learned bias, which counts only for the choice.
    scoring: Literal["softmax", "sigmoid", "sqrtsoftplus"] = "softmax"
    normalize: bool = True  # whether a token's weights add up to 1, before the scale
    scale: float = 1.0
    groups: int = 1
    groups_per_token: int = 1
    table_rows: int = 0  # if any, a table with a row for each token id makes the choice
    float32: bool = False  # whether the logits are kept in float32, whatever the model's dtype

    def __post_init__(self) -> None:
        size, extra = divmod(self.count, self.groups)
        if extra or self.groups_per_token > self.groups:
            raise ValueError(
                f"{self.count} experts do not make {self.groups} equal groups, of which a token "
                f"takes {self.groups_per_token}"
            )
        if self.scoring == "sigmoid" and size < 2:
            raise ValueError("a group is scored by its two best experts, and these have one each")
        if self.per_token > (reach := size * self.groups_per_token):
            raise ValueError(f"a token cannot take {self.per_token} of {reach} experts")


class Choices(NamedTuple):
    experts: Tensor  # [tokens, choices] of int32, none twice in a row; -1 is no choice
    shares: Tensor  # the weight of each, in float32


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
