"""The two ends of a model: ids to vectors, and vectors to logits. Ranks split the vocabulary."""

import torch.nn.functional as F
from torch import Tensor

from aserve.core.rank_plan import EMBEDDING, HEAD
from aserve.layers.norm import AddNorm
from aserve.layers.parts import Parts


class Embedding:
    def __init__(self, parts: Parts) -> None:
        self.weight = parts.weights.read(f"{EMBEDDING}.weight")
        self._first = parts.weights.cuts[f"{EMBEDDING}.weight"].spans[0].start
        self._whole = len(self.weight) == parts.config.vocab_size
        self._multiplier = parts.config.embedding_multiplier
        self._group = parts.group

    def __call__(self, ids: Tensor) -> Tensor:
        if self._whole:
            vectors = F.embedding(ids, self.weight)
        else:
            ids = ids - self._first
            own = ids.clamp(0, len(self.weight) - 1)
            vectors = F.embedding(own, self.weight) * (own == ids)[:, None]
        vectors = self._group.reduce(vectors, EMBEDDING)
        return vectors if self._multiplier == 1 else vectors * self._multiplier


class Head:
    def __init__(self, parts: Parts, embedding: Embedding | None) -> None:
        """`embedding` is this rank's, if it has one: a tied head shares it, unless it is packed."""
        config = parts.config
        self._norm = AddNorm(parts, "model.norm", {"plain"})
        self._linear = parts.kernels.linear
        self._gather = parts.group.gatherer(HEAD, config.vocab_size)
        self._divisor = config.logits_scaling
        if config.tie_word_embeddings and embedding is not None:
            weight = embedding.weight
        else:
            weight = parts.matrices.wide(EMBEDDING if config.tie_word_embeddings else HEAD)
        self._weight = parts.kernels.pack(weight)

    def __call__(self, hidden: Tensor) -> Tensor:
        """Every rank gets all the logits, so each samples the same token with no message."""
        normed, _ = self._norm(hidden, None)
        assert normed.plain is not None
        logits = self._gather(self._linear(normed.plain, self._weight, None))
        return logits if self._divisor == 1 else logits / self._divisor
