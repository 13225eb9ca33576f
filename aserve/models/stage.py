"""The part of a model that one rank holds."""

from collections.abc import Callable

import torch
from torch import Tensor

from aserve.core.placement import Placement
from aserve.kernels.batch import Batch
from aserve.layers.parts import Parts
from aserve.layers.rotary import angle_table
from aserve.layers.vocabulary import Embedding, Head
from aserve.models.llama import LlamaLayer
from aserve.moe.block import ExpertBlock


class ModelStage:
    def __init__(self, parts: Parts, placement: Placement, loaded: Callable[[int], None]) -> None:
        """`loaded` is told how many layers have been read."""
        self._config = parts.config
        self._group = parts.group
        self._device = parts.weights.device
        self.embedding = Embedding(parts) if placement.embeds else None
        self.head = Head(parts, self.embedding) if placement.samples else None
        layers = []
        for index in placement.layers:
            layers.append(LlamaLayer(parts, index))
            loaded(len(layers))
        self._layers: list[Callable[..., tuple[Tensor, Tensor]]] = [*layers]
        self._attentions = [layer.attention for layer in layers]
        self._experts = [layer.mlp for layer in layers if isinstance(layer.mlp, ExpertBlock)]
        self.cache_specs = [attention.spec for attention in self._attentions]

    def compile(self) -> None:
        """A layer at a time, so that one compilation serves them all."""
        for block in *self._attentions, *self._experts:
            block.mix = torch.compiler.disable(block.mix)  # type: ignore[method-assign]
        calls = [layer.__call__ for layer in self._layers]  # type: ignore[operator]
        self._layers = [torch.compile(call, dynamic=True) for call in calls]

    def attach(self, caches: list[Tensor], positions: int) -> None:
        """Take a cache for each of `cache_specs`, in place of any before."""
        angles = angle_table(self._config.rope, self._config.head_dim, positions, self._device)
        for attention, cache in zip(self._attentions, caches, strict=True):
            attention.cache, attention.angles = cache, angles

    def run_layers(self, x: Tensor, batch: Batch, out: Tensor, kept: Tensor | None) -> None:
        """With `kept`, only those tokens take the last MLP, and only their outputs are written."""
        residual = None
        for layer in self._layers[:-1]:
            x, residual = layer(x, residual, batch, None)
        x, residual = self._layers[-1](x, residual, batch, kept)
        x = self._group.reduce(x, "stage output")
        if kept is None:
            torch.add(x, residual, out=out)
        else:
            out[kept] = x + residual
