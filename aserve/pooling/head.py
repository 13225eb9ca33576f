"""From each token's hidden state to each input's embedding, in float32."""

from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from aserve.core.pooling import Dense, Mode, PoolingConfig
from aserve.layers.checkpoint import Checkpoint
from aserve.pooling.base import Function, Weights
from aserve.pooling.batch import PackedBatch


class EmbeddingHead:
    def __init__(self, pooling: PoolingConfig, folder: Path, device: torch.device) -> None:
        self._modes, self._width = pooling.modes, pooling.width
        self._functions: list[Function] = []
        for module in pooling.modules:
            if isinstance(module, Dense):
                checkpoint = Checkpoint(folder / module.path, device, torch.float32)
                outputs = {"linear": module.outputs}
                linear = Weights(checkpoint).linear(module.inputs, outputs, bias=module.bias)
                checkpoint.close_files()
                self._functions += linear, getattr(torch.nn, module.activation)()
            else:
                self._functions.append(partial(F.normalize, dim=1))

    def __call__(self, states: Tensor, batch: PackedBatch) -> Tensor:
        vectors = torch.cat([pool(states, batch, mode) for mode in self._modes], 1)
        for function in self._functions:
            vectors = function(vectors)
        return vectors[:, : self._width]


def pool(states: Tensor, batch: PackedBatch, mode: Mode) -> Tensor:
    if mode in ("cls", "lasttoken"):
        return states[batch.first_pooled if mode == "cls" else batch.lasts].float()

    def reduce(values: Tensor, how: str) -> Tensor:
        # Unlike a scatter, this adds in a fixed order. Checking the lengths would wait for the GPU.
        lengths = batch.lasts + 1 - batch.firsts
        return torch.segment_reduce(values, how, lengths=lengths, unsafe=True)

    if mode == "max":
        return reduce(states.float().masked_fill(batch.pooled[:, None] == 0, -torch.inf), "max")
    weights = batch.pooled * (batch.positions + 1) if mode == "weightedmean" else batch.pooled
    weights = weights[:, None].float()
    sums, totals = reduce(states * weights, "sum"), reduce(weights, "sum")
    return sums / (totals.sqrt() if mode == "mean_sqrt_len_tokens" else totals)
