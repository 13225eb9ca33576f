"""The table of rotary angles, under each scaling for long contexts."""

import math

import torch
from torch import Tensor

from aserve.core.rope_config import RopeConfig


class Rotary:
    """A rotary embedding. The layers that are given the same one share its table."""

    def __init__(self, config: RopeConfig, size: int) -> None:
        self.config = config
        self.size = size  # of the rotated part of a head
        self._table = torch.empty(0)

    def table(self, positions: int, device: torch.device) -> Tensor:
        if len(self._table) != positions:
            self._table = angle_table(self.config, self.size, positions, device)
        return self._table


def angle_table(rope: RopeConfig, head_size: int, positions: int, device: torch.device) -> Tensor:
    """[positions, head size] in float32: a position's cosines, then its sines."""
    rates = 1.0 / rope.rope_theta ** (torch.arange(0, head_size, 2) / head_size)
    slowed = _slowed_share(rope, rates)
    rates = rates * (1 - slowed) + rates / rope.factor * slowed
    if rope.rope_type == "proportional":
        rates[int(rope.partial_rotary_factor * head_size // 2) :] = 0
    angles = torch.arange(positions, device=device)[:, None] * rates.to(device)
    return torch.cat([angles.cos(), angles.sin()], dim=1) * _amplitude(rope)


def _slowed_share(rope: RopeConfig, rates: Tensor) -> Tensor:
    """How far each rate is slowed by the factor: 0 for the fast ones, 1 for the slow."""
    trained = rope.original_max_position_embeddings
    if rope.rope_type == "llama3":
        turns = rates * trained / math.tau
        band = rope.high_freq_factor - rope.low_freq_factor
        return ((rope.high_freq_factor - turns) / max(band, 1e-9)).clamp(0, 1)
    if rope.rope_type == "yarn":
        first, last = (
            len(rates) * math.log(trained / (math.tau * turns), rope.rope_theta)
            for turns in (rope.beta_fast, rope.beta_slow)
        )
        if rope.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * len(rates) - 1)
        return ((torch.arange(len(rates)) - first) / (last - first or 1e-3)).clamp(0, 1)
    return torch.full_like(rates, rope.rope_type in ("linear", "proportional"))


def _amplitude(rope: RopeConfig) -> float:
    if rope.rope_type != "yarn":
        return 1.0
    if rope.attention_factor is not None:
        return rope.attention_factor
    growth = 0.1 * math.log(max(rope.factor, 1.0))
    if rope.mscale and rope.mscale_all_dim:
        return (1 + growth * rope.mscale) / (1 + growth * rope.mscale_all_dim)
    return 1 + growth
