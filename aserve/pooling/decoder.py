"""Llama, Mistral, Qwen2 and Qwen3 as embedders: their layers, with no cache and no LM head."""

from typing import ClassVar

import torch.nn.functional as F
from torch import Tensor

from aserve.kernels.packed_attention.reference import Pattern
from aserve.layers.rotary import angle_table
from aserve.models.decoder import DecoderConfig
from aserve.models.llama import LlamaConfig
from aserve.models.mistral import MistralConfig
from aserve.models.qwen import Qwen2Config, Qwen3Config
from aserve.pooling.attention import PackedAttention
from aserve.pooling.base import Backbone, Weights, rotate
from aserve.pooling.batch import PackedBatch


class DecoderLayer:
    def __init__(self, index: int, config: DecoderConfig, weights: Weights) -> None:
        name, eps, inner = f"layers.{index}", config.rms_norm_eps, config.intermediate_size
        (hidden, heads, kv_heads), size = config.attention_sizes, config.head_size
        if heads % kv_heads:
            raise ValueError(f"{kv_heads} key/value heads do not divide {heads} attention heads")
        window = config.window(index)
        self.pattern = Pattern(causal=True, reach=window - 1 if window else None)
        self._size, self._heads = size, [heads, kv_heads, kv_heads]
        bias, mlp_bias = (getattr(config, f"{each}_bias", False) for each in ("attention", "mlp"))
        attention = f"{name}.self_attn"
        self._attention_norm = weights.rms_norm(f"{name}.input_layernorm", hidden, eps)
        qkv = {f"{attention}.{x}_proj": n * size for x, n in zip("qkv", self._heads, strict=True)}
        self._qkv = weights.linear(hidden, qkv, bias=bias or type(config) is Qwen2Config)
        normed = "qk" if isinstance(config, Qwen3Config) else ""
        self._head_norms = [weights.rms_norm(f"{attention}.{x}_norm", size, eps) for x in normed]
        self._output = weights.linear(heads * size, {f"{attention}.o_proj": hidden}, bias=bias)
        self._mlp_norm = weights.rms_norm(f"{name}.post_attention_layernorm", hidden, eps)
        gate_up = {f"{name}.mlp.gate_proj": inner, f"{name}.mlp.up_proj": inner}
        self._gate_up = weights.linear(hidden, gate_up, bias=mlp_bias)
        self._down = weights.linear(inner, {f"{name}.mlp.down_proj": hidden}, bias=mlp_bias)

    def __call__(self, x: Tensor, attend: PackedAttention, angles: Tensor) -> Tensor:
        heads = self._qkv(self._attention_norm(x)).unflatten(1, (-1, self._size))
        q, k, v = heads.split(self._heads, 1)
        if self._head_norms:
            q, k = self._head_norms[0](q), self._head_norms[1](k)
        x = x + self._output(attend(rotate(q, angles), rotate(k, angles), v))
        gate, up = self._gate_up(self._mlp_norm(x)).chunk(2, 1)
        return x + self._down(F.silu(gate) * up)


class Llama(Backbone):
    Config: ClassVar[type] = LlamaConfig
    prefix = "model."

    def __init__(self, config: DecoderConfig, weights: Weights, positions: int) -> None:
        self._angles = angle_table(config.rope, config.head_size, positions, weights.device)
        self._words = weights.tensor("embed_tokens.weight", config.vocab_size, config.hidden_size)
        layers = range(config.num_hidden_layers)
        self._layers = [DecoderLayer(index, config, weights) for index in layers]
        self._norm = weights.rms_norm("norm", config.hidden_size, config.rms_norm_eps)

    def __call__(self, batch: PackedBatch) -> Tensor:
        x, angles = self._words[batch.ids], self._angles[batch.positions]
        patterns = {layer.pattern for layer in self._layers}
        attention = {pattern: PackedAttention(batch, pattern) for pattern in patterns}
        for layer in self._layers:
            x = layer(x, attention[layer.pattern], angles)
        return self._norm(x)


class Mistral(Llama):
    Config = MistralConfig


class Qwen2(Llama):
    Config = Qwen2Config


class Qwen3(Llama):
    Config = Qwen3Config
