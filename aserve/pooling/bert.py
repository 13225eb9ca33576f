"""BERT: post-norm layers over learned positions. RoBERTa and XLM-R number their positions anew."""

from collections.abc import Callable
from typing import ClassVar, NamedTuple

import torch
from msgspec import Struct
from torch import Tensor

from aserve.core.rope_config import Count, Positive, Size
from aserve.kernels.packed_attention.reference import Pattern
from aserve.pooling.attention import PackedAttention
from aserve.pooling.base import Encoder, Weights, activation
from aserve.pooling.batch import PackedBatch


class BertConfig(Struct, frozen=True, kw_only=True):
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    max_position_embeddings: Size
    type_vocab_size: Size = 2
    pad_token_id: Count = 1
    hidden_act: str = "gelu"
    layer_norm_eps: Positive = 1e-12
    position_embedding_type: str = "absolute"

    def __post_init__(self) -> None:
        if (kind := self.position_embedding_type) != "absolute":
            raise ValueError(f"the position_embedding_type {kind} is not supported")
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("num_attention_heads does not divide hidden_size")


class AttentionNames(NamedTuple):
    projections: tuple[str, ...] = ("self.query", "self.key", "self.value")
    output: str = "output.dense"
    norm: str = "output.LayerNorm"


class BertLayer:
    """h = norm(x + attention(x)), then norm(h + mlp(h))."""

    def __init__(
        self, name: str, config: BertConfig, weights: Weights, names: AttentionNames
    ) -> None:
        hidden, inner, eps = config.hidden_size, config.intermediate_size, config.layer_norm_eps
        self._heads, self._activation = config.num_attention_heads, activation(config.hidden_act)
        projections = {f"{name}.attention.{each}": hidden for each in names.projections}
        self._qkv = weights.linear(hidden, projections)
        self._output = weights.linear(hidden, {f"{name}.attention.{names.output}": hidden})
        self._attention_norm = weights.layer_norm(f"{name}.attention.{names.norm}", hidden, eps)
        self._up = weights.linear(hidden, {f"{name}.intermediate.dense": inner})
        self._down = weights.linear(inner, {f"{name}.output.dense": hidden})
        self._mlp_norm = weights.layer_norm(f"{name}.output.LayerNorm", hidden, eps)

    def __call__(self, x: Tensor, attend: PackedAttention) -> Tensor:
        qkv = self._qkv(x).unflatten(1, (3, self._heads, -1)).unbind(1)
        x = self._attention_norm(x + self._output(attend(*qkv)))
        return self._mlp_norm(x + self._down(self._activation(self._up(x))))


class Bert(Encoder):
    Config: ClassVar[type] = BertConfig
    prefix = "bert."
    attention_names = AttentionNames()
    classifier_names = "pooler.dense", "classifier"
    has_token_types = True
    score_bias: Tensor | None = None

    def __init__(self, config: BertConfig, weights: Weights, positions: int) -> None:
        self.config, hidden = config, config.hidden_size

        def table(kind: str, rows: int) -> Tensor:
            return weights.tensor(f"embeddings.{kind}_embeddings.weight", rows, hidden)

        self._words = table("word", config.vocab_size)
        self._positions = table("position", config.max_position_embeddings)
        self._types = table("token_type", config.type_vocab_size) if self.has_token_types else None
        self._norm = weights.layer_norm("embeddings.LayerNorm", hidden, config.layer_norm_eps)
        self._layers = [
            BertLayer(f"encoder.layer.{index}", config, weights, self.attention_names)
            for index in range(config.num_hidden_layers)
        ]

    def __call__(self, batch: PackedBatch) -> Tensor:
        x = self._words[batch.ids]
        if self._types is not None:
            x = x + self._types[batch.types]
        x = self._norm(x + self._positions[self.position_ids(batch)])
        attend = PackedAttention(batch, Pattern(), self.score_bias)
        for layer in self._layers:
            x = layer(x, attend)
        return x

    def position_ids(self, batch: PackedBatch) -> Tensor:
        return batch.positions

    def read_classifier(self, weights: Weights) -> Callable[[Tensor, PackedBatch], Tensor]:
        hidden, (first, second) = self.config.hidden_size, self.classifier_names
        dense, score = weights.linear(hidden, {first: hidden}), weights.linear(hidden, {second: 1})
        return lambda states, batch: score(dense(states[batch.firsts]).tanh())


class Roberta(Bert):
    prefix = "roberta."
    classifier_names = "classifier.dense", "classifier.out_proj"

    @property
    def padding_id(self) -> int:
        return self.config.pad_token_id

    def position_ids(self, batch: PackedBatch) -> Tensor:
        """They count on from the padding id. A padding token within a text takes no position."""
        counts = (batch.ids != self.padding_id).long()
        total = counts.cumsum(0)
        firsts = torch.arange(len(total), device=total.device) - batch.positions
        earlier = (total - counts)[firsts]
        return (total - earlier) * counts + self.padding_id
