"""A tensor of the checkpoint that is used as it is, such as a bias or a table."""

from collections.abc import Iterator

import torch

from aserve.core.sharding import Shard
from aserve.layers.loader import Loader
from aserve.layers.module import Module, Weight


class SmallTensor(Module):
    def __init__(self, name: str, shard: Shard, dtype: torch.dtype | None = torch.float32) -> None:
        """A `dtype` of None is the model's."""
        self._declared, self._dtype = Weight(name, shard), dtype

    def weights(self) -> Iterator[Weight]:
        yield self._declared

    def load(self, loader: Loader) -> None:
        name, shard, _ = self._declared
        self.values = loader.checkpoint.read_as(name, shard, self._dtype or loader.checkpoint.dtype)
