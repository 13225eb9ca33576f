"""ModernBERT: pre-norm layers with rotary positions and a gated MLP. Most attend to a window."""

from collections.abc import Callable
from typing import Any, Literal

from msgspec import Struct
from torch import Tensor

from aserve.core.rope_config import PositionSettings, Positive, RopeConfig, Size
from aserve.kernels.packed_attention.reference import Pattern
from aserve.layers.rotary import angle_table
from aserve.pooling.attention import PackedAttention
from aserve.pooling.base import Encoder, Function, Weights, activation, rotate
from aserve.pooling.batch import PackedBatch
from aserve.pooling.head import pool

Kind = Literal["full_attention", "sliding_attention"]


class ModernBertConfig(Struct, frozen=True, kw_only=True):
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    max_position_embeddings: Size
    hidden_activation: str = "gelu"
    norm_eps: Positive = 1e-5
    norm_bias: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    local_attention: Size = 128  # the window's width, half of it on each side
    layer_types: tuple[Kind, ...] | None = None
    global_attn_every_n_layers: Size = 3
    rope_parameters: dict[Kind, dict[str, Any] | None] = {}
    rope_scaling: dict[str, Any] = {}
    global_rope_theta: Positive = 160000.0
    local_rope_theta: Positive | None = 10000.0  # null stands for the global one
    classifier_pooling: Literal["cls", "mean"] = "cls"
    classifier_activation: str = "gelu"
    classifier_bias: bool = False

    def __post_init__(self) -> None:
        if len(self.kinds) < self.num_hidden_layers:
            raise ValueError(f"layer_types names {len(self.kinds)} layers, which is too few")
        if self.hidden_size % (2 * self.num_attention_heads):
            raise ValueError("hidden_size is not an even multiple of num_attention_heads")

    @property
    def kinds(self) -> tuple[Kind, ...]:
        return self.layer_types or tuple(
            "sliding_attention" if index % self.global_attn_every_n_layers else "full_attention"
            for index in range(self.num_hidden_layers)
        )

    def rope(self, kind: Kind) -> RopeConfig:
        local = self.local_rope_theta if kind == "sliding_attention" else None
        return PositionSettings(
            max_position_embeddings=self.max_position_embeddings,
            rope_theta=local or self.global_rope_theta,
            rope_parameters=(self.rope_parameters.get(kind) or {}) | self.rope_scaling,
        ).rope

    def read_norm(self, weights: Weights, name: str) -> Function:
        return weights.layer_norm(name, self.hidden_size, self.norm_eps, bias=self.norm_bias)


class ModernBertLayer:
    def __init__(self, index: int, config: ModernBertConfig, weights: Weights) -> None:
        name, hidden, inner = f"layers.{index}", config.hidden_size, config.intermediate_size
        self.kind, self._heads = config.kinds[index], config.num_attention_heads
        self._activation, bias = activation(config.hidden_activation), config.attention_bias
        # The first layer's input has just passed the embedding's norm.
        self._attention_norm = config.read_norm(weights, f"{name}.attn_norm") if index else None
        self._qkv = weights.linear(hidden, {f"{name}.attn.Wqkv": 3 * hidden}, bias=bias)
        self._output = weights.linear(hidden, {f"{name}.attn.Wo": hidden}, bias=bias)
        self._mlp_norm = config.read_norm(weights, f"{name}.mlp_norm")
        self._up = weights.linear(hidden, {f"{name}.mlp.Wi": 2 * inner}, bias=config.mlp_bias)
        self._down = weights.linear(inner, {f"{name}.mlp.Wo": hidden}, bias=config.mlp_bias)

    def __call__(self, x: Tensor, attend: PackedAttention, angles: Tensor) -> Tensor:
        normed = self._attention_norm(x) if self._attention_norm else x
        q, k, v = self._qkv(normed).unflatten(1, (3, self._heads, -1)).unbind(1)
        x = x + self._output(attend(rotate(q, angles), rotate(k, angles), v))
        gate, up = self._up(self._mlp_norm(x)).chunk(2, 1)
        return x + self._down(self._activation(gate) * up)


class ModernBert(Encoder):
    Config = ModernBertConfig
    prefix = "model."

    def __init__(self, config: ModernBertConfig, weights: Weights, positions: int) -> None:
        self._config, hidden = config, config.hidden_size
        self._patterns: dict[Kind, Pattern] = {
            "full_attention": Pattern(),
            "sliding_attention": Pattern(reach=config.local_attention // 2),
        }
        size = hidden // config.num_attention_heads
        self._angles = {
            kind: angle_table(config.rope(kind), size, positions, weights.device)
            for kind in self._patterns
        }
        self._words = weights.tensor("embeddings.tok_embeddings.weight", config.vocab_size, hidden)
        self._first_norm = config.read_norm(weights, "embeddings.norm")
        layers = range(config.num_hidden_layers)
        self._layers = [ModernBertLayer(index, config, weights) for index in layers]
        self._final_norm = config.read_norm(weights, "final_norm")

    def __call__(self, batch: PackedBatch) -> Tensor:
        x = self._first_norm(self._words[batch.ids])
        by_kind = {
            kind: (PackedAttention(batch, pattern), self._angles[kind][batch.positions])
            for kind, pattern in self._patterns.items()
        }
        for layer in self._layers:
            x = layer(x, *by_kind[layer.kind])
        return self._final_norm(x)

    def read_classifier(self, weights: Weights) -> Callable[[Tensor, PackedBatch], Tensor]:
        config, hidden = self._config, self._config.hidden_size
        dense = weights.linear(hidden, {"head.dense": hidden}, bias=config.classifier_bias)
        function = activation(config.classifier_activation)
        norm = config.read_norm(weights, "head.norm")
        score = weights.linear(hidden, {"classifier": 1})

        def classify(states: Tensor, batch: PackedBatch) -> Tensor:
            pooled = pool(states, batch, config.classifier_pooling).to(states.dtype)
            return score(norm(function(dense(pooled))))

        return classify
