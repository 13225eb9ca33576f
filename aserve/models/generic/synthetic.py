"""Small random weights for a model of any size, with which it runs in float32 on the CPU.

How a model treats positions, masks and state does not depend on its weights. So it is examined with
these: in little memory, with no rounding to hide a fault, and before any weight has been fetched.
"""

import math
from dataclasses import replace
from functools import partial
from typing import cast

import torch
from torch import Tensor

from aserve.comm.tensor_group import TensorGroup
from aserve.core.sharding import Shard
from aserve.kernels.suite import torch_kernels
from aserve.layers.checkpoint import Checkpoint
from aserve.layers.loader import Loader
from aserve.layers.module import Weight
from aserve.models.generic.definition import Definition

TOKEN_IDS = 200  # the rows of the embedding
_RANK = 16
_LARGEST = 1 << 27  # of a tensor that stays with transformers, and so is whole on every rank


def synthetic_model(text: str) -> Definition:
    definition, generator = Definition(text), torch.Generator().manual_seed(0)
    linears, experts = definition.linears(), definition.experts()
    taken_over = {*linears, *experts, definition.embedding_name}
    for name, tensor in definition.stored.items():
        if tensor.numel() > _LARGEST and name.rpartition(".")[0] not in taken_over:
            raise ValueError(f"{name} is too large to be whole on every rank")
        definition.put(name, _random_like(tensor, generator))
    embedding = definition.modules[definition.embedding_name]
    table = torch.randn(TOKEN_IDS, embedding.embedding_dim, generator=generator)
    definition.put(f"{definition.embedding_name}.weight", table)
    embedding.padding_idx = None
    pool = torch.randn(
        max(map(max, linears.values())) + 2 * len(linears), _RANK, generator=generator
    )
    for index, (name, (inputs, outputs)) in enumerate(linears.items()):
        narrow, widen = pool[2 * index :][:inputs], pool[2 * index + 1 :][:outputs]
        definition.modules[name].forward = partial(_linear, narrow, widen)
    for name in experts:
        definition.modules[name].forward = _experts
    return definition


class _SyntheticCheckpoint:
    """A synthetic linear has no matrix, so `read` gives a placeholder that `linear` looks up."""

    dtype = torch.float32

    def __init__(self, definition: Definition) -> None:
        self._definition = definition
        self._linears: dict[int, tuple[Weight, ...]] = {}  # by their placeholder's address

    def read(self, *weights: Weight) -> Tensor:
        if not weights[0].quantizable:
            return self.read_as(weights[0].name, weights[0].shard, self.dtype)
        placeholder = torch.zeros(1, 1)
        self._linears[placeholder.data_ptr()] = weights
        return placeholder

    read_ahead = read

    def read_as(self, name: str, shard: Shard, dtype: torch.dtype) -> Tensor:
        owner, _, own = name.rpartition(".")
        return torch.clone(getattr(self._definition.modules[owner], own))

    def linear(self, x: Tensor, placeholder: Tensor, bias: Tensor | None) -> Tensor:
        weights, modules = self._linears[placeholder.data_ptr()], self._definition.modules
        return torch.cat([modules[each.stem](x) for each in weights], dim=1)


def synthetic_loader(definition: Definition) -> Loader:
    """With this, aserve's blocks take the weights of a synthetic model, whole."""
    checkpoint = _SyntheticCheckpoint(definition)
    kernels = replace(torch_kernels(), linear=checkpoint.linear)
    return Loader(cast(Checkpoint, checkpoint), kernels, TensorGroup(kernels), None, False)


def _random_like(tensor: Tensor, generator: torch.Generator) -> Tensor:
    """Its entries overlap in memory, so it takes the sum of its sides and not their product."""
    if not tensor.is_floating_point():
        return torch.zeros((), dtype=tensor.dtype).expand(tensor.shape)
    values = torch.randn(sum(tensor.shape) + 1, generator=generator)
    values = values * tensor.shape[-1] ** -0.5 if tensor.ndim > 1 else 0.7 + 0.2 * values
    return values.as_strided(tensor.shape, [1] * tensor.ndim)


def _linear(narrow: Tensor, widen: Tensor, x: Tensor) -> Tensor:
    return (x @ narrow / math.sqrt(2 * narrow.numel())) @ widen.T


def _experts(x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """It depends on the routing, but gently: else rounding errors grow from layer to layer."""
    return x.roll(1, -1).tanh() + (chosen.sin() * weights).mean(1, keepdim=True)
