"""The two ends of a model: ids to vectors, and vectors to logits. Ranks split the vocabulary."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from aserve.core.collective import Collective
from aserve.core.sharding import Shard
from aserve.layers.loader import Loader
from aserve.layers.module import Module, Weight
from aserve.layers.partition import Partition


class Embedding(Module):
    def __init__(self, name: str, vocabulary: int, hidden: int, partition: Partition) -> None:
        self._own = partition.outputs(vocabulary)
        self._whole = len(self._own) == vocabulary
        self.declared = Weight(f"{name}.weight", Shard((vocabulary, hidden), 0, (self._own,)))
        self.tied_to: Weight | None = None  # a tied pair may be stored under either name
        self.table: Tensor | None = None

    def weights(self) -> Iterator[Weight]:
        yield self.declared

    def collectives(self) -> Iterator[Collective]:
        yield Collective("all-reduce", self.declared.stem, self.declared.shard.shape[1])

    def load(self, loader: Loader) -> None:
        stored, tied = self.declared, self.tied_to
        if tied and stored.name not in loader.checkpoint and tied.name in loader.checkpoint:
            stored = tied
        # A tied head may compare the values with its own, and so needs them at once.
        self.table = (loader.checkpoint.read if tied else loader.checkpoint.read_ahead)(stored)
        self._group = loader.group

    def __call__(self, ids: Tensor) -> Tensor:
        assert self.table is not None
        if self._whole:
            vectors = F.embedding(ids, self.table)
        else:
            ids = ids - self._own.start
            own = ids.clamp(0, len(self.table) - 1)
            vectors = F.embedding(own, self.table) * (own == ids)[:, None]
        return self._group.reduce(vectors, self.declared.stem)


class LMHead(Module):
    def __init__(self, name: str, embedding: Embedding, *, tied: bool) -> None:
        self.declared = Weight(f"{name}.weight", embedding.declared.shard)
        self._embedding = embedding if tied else None
        if tied:
            embedding.tied_to = self.declared

    def children(self) -> Iterator[Module]:
        return iter(())  # the embedding belongs to the first stage, which may be another

    def weights(self) -> Iterator[Weight]:
        yield self._embedding.declared if self._embedding else self.declared

    def collectives(self) -> Iterator[Collective]:
        yield Collective("all-gather", self.declared.stem, self.declared.shard.shape[0])

    def load(self, loader: Loader) -> None:
        self._linear = loader.kernels.linear
        self._gather = loader.group.gatherer(self.declared.stem, self.declared.shard.shape[0])
        self._weight = loader.kernels.pack(self._read(loader))

    def __call__(self, x: Tensor) -> Tensor:
        """Every rank gets all the logits, so each samples the same token with no message."""
        return self._gather(self._linear(x, self._weight, None))

    def _read(self, loader: Loader) -> Tensor:
        """A stored head wins over tying, as in transformers: merged fine-tunes keep the flag."""
        if self._embedding is None and loader.declared is None:
            return loader.checkpoint.read_ahead(self.declared)
        if self._embedding is None:
            return loader.read_dequantized(self.declared)
        table = self._embedding.table  # None unless this is the first stage too
        if self.declared.name in loader.checkpoint:
            stored = loader.read_dequantized(self.declared)
            return table if table is not None and torch.equal(stored, table) else stored
        return loader.read_dequantized(self._embedding.declared) if table is None else table
