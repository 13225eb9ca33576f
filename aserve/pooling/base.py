"""What the runner asks of a family, and the blocks from which families are built."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from aserve.core.sharding import Shard
from aserve.layers.checkpoint import Checkpoint
from aserve.layers.module import Weight
from aserve.pooling.batch import PackedBatch

Function = Callable[[Tensor], Tensor]

_ACTIVATIONS: dict[str, Function] = {
    "gelu": F.gelu,
    "gelu_new": partial(F.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "silu": F.silu,
    "swish": F.silu,
}


class Backbone(ABC):
    """A transformer that gives a hidden state for each token. Its constructor reads its weights."""

    Config: ClassVar[type]
    prefix: ClassVar[str]  # of its tensors' names, in a checkpoint that has a head as well

    @abstractmethod
    def __init__(self, config: Any, weights: "Weights", positions: int) -> None:
        """No input will have more tokens than `positions`."""

    @abstractmethod
    def __call__(self, batch: PackedBatch) -> Tensor: ...


class Encoder(Backbone):
    @abstractmethod
    def read_classifier(self, weights: "Weights") -> Callable[[Tensor, PackedBatch], Tensor]:
        """The head of a cross-encoder: from the hidden states to one logit an input."""


class Weights:
    """Reads a checkpoint's tensors, as the functions that apply them."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self.device, self.dtype = checkpoint.device, checkpoint.dtype

    def tensor(self, name: str, *shape: int) -> Tensor:
        return self._checkpoint.read(Weight(name, Shard(shape)))

    def linear(self, inputs: int, outputs: dict[str, int], *, bias: bool = True) -> Function:
        """The linears that `outputs` names, fused into one."""

        def read(suffix: str, *rest: int) -> Tensor:
            parts = [Weight(f"{name}.{suffix}", Shard((n, *rest))) for name, n in outputs.items()]
            return self._checkpoint.read(*parts)

        return partial(F.linear, weight=read("weight", inputs), bias=read("bias") if bias else None)

    def layer_norm(self, name: str, size: int, eps: float, *, bias: bool = True) -> Function:
        shift = self.tensor(f"{name}.bias", size) if bias else None
        scale = self.tensor(f"{name}.weight", size)
        return partial(F.layer_norm, normalized_shape=[size], weight=scale, bias=shift, eps=eps)

    def rms_norm(self, name: str, size: int, eps: float) -> Function:
        scale = self.tensor(f"{name}.weight", size)
        return partial(F.rms_norm, normalized_shape=[size], weight=scale, eps=eps)


def activation(name: str) -> Function:
    if name not in _ACTIVATIONS:
        raise ValueError(f"the activation {name} is not supported, only {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def rotate(heads: Tensor, angles: Tensor) -> Tensor:
    """`heads` is [tokens, heads, size]. `angles` is [tokens, size]: cosines, then sines."""
    (x, y), (cos, sin) = heads.chunk(2, -1), angles[:, None].chunk(2, -1)
    return torch.cat([x * cos - y * sin, y * cos + x * sin], -1).to(heads.dtype)
