"""What the runner needs of a vision tower."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from aserve.core.images import EncoderSpec, HostTensor, Image, ImageSupport

Inputs = dict[str, Tensor]  # the processor's. The pixels are on the device, and the rest is not
# The hidden states, and then whatever else the layers read. Each is [tiles, patches, width].
State = list[Tensor]


class Tower(ABC):
    """Three parts, so that the layers can run in CUDA graphs, and in several steps."""

    layers: list[Any]
    width: int
    patches_per_token: int
    tile: int | None = None  # the patches of a tile, if the processor cuts images into tiles
    channel_run: int  # how many consecutive pixel values belong to one colour
    graphable = True

    def __init__(self, model: Any, support: ImageSupport, device: torch.device) -> None:
        """`model` is transformers' own, with no weights in its language model."""
        self.support, self.device, self.dtype = support, device, model.config.dtype
        self.model, self._normalization = model, None
        if support.normalization:
            self._normalization = torch.tensor(support.normalization, device=device)[..., None]
        # While a padded image is encoded: 0 and the number of its real patches, on the device.
        self.bounds: Tensor | None = None
        self._adopt(model)

    def spec(self, step_tokens: int) -> EncoderSpec:
        support, sizes = self.support, (self.width, self.patches_per_token, self.tile)
        cache_tokens = max(2 * support.largest.tokens, 4 * step_tokens)
        return EncoderSpec(len(self.layers), *sizes, bool(support.two_way), cache_tokens)

    def read(self, image: Image) -> Inputs:
        inputs = {name: self._staged(each) for name, each in image.inputs.items()}
        pixels = inputs["pixel_values"].to(self.device, non_blocking=True)
        if self._normalization is not None:
            scale, shift = self._normalization
            by_channel = pixels.view(-1, len(scale), self.channel_run).float()
            pixels = by_channel.mul_(scale).add_(shift).view(pixels.shape)
        return inputs | {"pixel_values": pixels.to(self.dtype)}

    @abstractmethod
    def _adopt(self, model: Any) -> None:
        """Take the model's modules, and set the sizes above."""

    @abstractmethod
    def begin(self, inputs: Inputs) -> State: ...

    @abstractmethod
    def layer(self, index: int, state: State) -> Tensor:
        """The next hidden states. It may not read a tensor of the device on the host."""

    @abstractmethod
    def finish(self, hidden: Tensor, inputs: Inputs) -> Tensor:
        """The embeddings: [tokens, the language model's hidden size]."""

    def _staged(self, host: HostTensor) -> Tensor:
        pinned = self.device.type == "cuda"
        tensor = torch.empty(host.shape, dtype=getattr(torch, host.dtype), pin_memory=pinned)
        if host.data is None:
            return tensor.fill_(1)
        tensor.view(-1).view(torch.uint8).numpy()[:] = np.frombuffer(host.data, np.uint8)
        return tensor
