"""The two ends of a model: token ids to vectors, and vectors to logits."""

import torch.nn.functional as F
from torch import Tensor

from aserve.layers.norm import AddNorm
from aserve.layers.parts import Parts

_EMBEDDING = "model.embed_tokens.weight"


class Embedding:
    def __init__(self, parts: Parts) -> None:
        config = parts.config
        self.weight = parts.weights.read(_EMBEDDING, config.vocab_size, config.hidden_size)

    def __call__(self, ids: Tensor) -> Tensor:
        return F.embedding(ids, self.weight)


class Head:
    def __init__(self, parts: Parts, embedding: Embedding | None) -> None:
        """`embedding` is this rank's, if it has one: a tied head then shares its memory."""
        config = parts.config
        self._norm = AddNorm(parts, "model.norm")
        self._linear = parts.kernels.linear
        if config.tie_word_embeddings and embedding is not None:
            self._weight = embedding.weight
        else:
            name = _EMBEDDING if config.tie_word_embeddings else "lm_head.weight"
            self._weight = parts.weights.read(name, config.vocab_size, config.hidden_size)

    def __call__(self, hidden: Tensor) -> Tensor:
        normed, _ = self._norm(hidden, None)
        return self._linear(normed, self._weight, None)
