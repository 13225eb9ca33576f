"""gpt-oss: attention with sinks, in a window on every other layer, and experts with biases."""

from collections.abc import Container, Iterator
from itertools import chain
from typing import Any, ClassVar

import msgspec
import torch
from torch import Tensor

from aserve.core.errors import StartupError
from aserve.core.rope_config import Positive, Size
from aserve.core.sharding import Shard, scaled
from aserve.kernels.activation.reference import Activation
from aserve.kernels.experts.reference import Routing
from aserve.kernels.gemm.reference import Matrix
from aserve.layers.attention import Attention
from aserve.layers.formats.base import scale_name
from aserve.layers.loader import Loader
from aserve.layers.module import Module, Weight
from aserve.models.decoder import ATTENTION_KINDS, Decoder, DecoderConfig
from aserve.models.llama import LlamaLayer
from aserve.moe.block import MoEBlock
from aserve.moe.stacks import ExpertNames, ExpertSizes, ExpertStacks

_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "original_max_position_embeddings": 4096,
    "truncate": False,
}


class GptOssConfig(DecoderConfig, frozen=True, kw_only=True):
    layer_kinds: ClassVar[tuple[str, ...]] = ATTENTION_KINDS

    head_dim: Size | None = 64
    rms_norm_eps: Positive = 1e-5
    rope_theta: float | None = 150000.0
    rope_parameters: dict[str, Any] | None = msgspec.field(default_factory=_YARN.copy)
    sliding_window: int | None = 128
    attention_bias: bool = True
    num_local_experts: Size
    num_experts_per_tok: Size
    swiglu_alpha: Positive = 1.702
    swiglu_limit: Positive = 7.0

    def window(self, layer: int) -> int | None:
        if self.layer_types:
            return super().window(layer)
        return None if layer % 2 else self.sliding_window


class GptOssExperts(ExpertStacks):
    """Two stacked tensors with biases, in which each gate is followed by its up.

    llm-compressor stores each expert's projections as linears instead, as in other families.
    """

    def __init__(
        self, name: str, names: ExpertNames, activation: Activation, sizes: ExpertSizes
    ) -> None:
        super().__init__(name, names, activation, sizes)
        self._apart = False
        hidden, inner, span, count, own, _ = sizes
        first, second = f"{name}.experts.gate_up_proj", f"{name}.experts.down_proj"
        pairs = (scaled(span, 2),)
        self._first = Weight(first, Shard((count, 2 * inner, hidden), 1, pairs, own), True)
        self._second = Weight(second, Shard((count, hidden, inner), 2, (span,), own), True)
        self._biases = [Weight(f"{first}_bias", Shard((count, 2 * inner), 1, pairs, own))]
        if span.start == 0:  # of the ranks that share an expert, one adds its output's bias
            self._biases.append(
                Weight(f"{second}_bias", Shard((count, hidden), 1, (range(hidden),), own))
            )

    def weights(self) -> Iterator[Weight]:
        if self._apart:
            yield from super().weights()
            yield from chain(*self._biases_apart())
        else:
            yield from (self._first, self._second, *self._biases)

    def follow_layout(self, stored: Container[str]) -> None:
        self._apart = f"{self._name}.experts.0.gate_proj.bias" in stored

    def load(self, loader: Loader) -> None:
        self.follow_layout(loader.checkpoint)
        if self._apart:
            self._load_apart(loader)
        else:
            self._load_stacks(loader)

    def _biases_apart(self) -> list[list[Weight]]:
        """Those of the gates and ups, and those of the downs if this rank adds them."""
        hidden, inner, span, *_ = self._sizes
        shards = [Shard((inner,), 0, (span,)), Shard((hidden,))][: len(self._biases)]
        return [
            [Weight(f"{matrix.stem}.bias", shard) for matrix in stack]
            for stack, shard in zip(self._declare(), shards, strict=False)
        ]

    def _load_apart(self, loader: Loader) -> None:
        super().load(loader)
        experts, read = len(self._sizes.own), loader.checkpoint.read
        first, *second = (read(*biases).view(experts, -1) for biases in self._biases_apart())
        self.gate_up = self.gate_up._replace(bias=first)
        self.down = self.down._replace(bias=second[0] if second else None)

    def _load_stacks(self, loader: Loader) -> None:
        first, *second = (loader.checkpoint.read(bias) for bias in self._biases)
        gate_up = loader.finish(self._read_stack(loader, self._first).apply(_gates_above_ups))
        down = loader.finish(self._read_stack(loader, self._second))
        if gate_up.format != down.format:
            raise StartupError(
                f"{self._first.name} is in {gate_up.format} and its down_proj in {down.format}. "
                "Both must have the same format."
            )
        self.gate_up = gate_up._replace(bias=_gates_above_ups(first))
        self.down = down._replace(bias=second[0] if second else None)

    def _read_stack(self, loader: Loader, weight: Weight) -> Matrix:
        """In every format but MXFP4, a stack is stored as [experts, inputs, outputs]."""
        checkpoint = loader.checkpoint
        if weight.name not in checkpoint:
            return loader.read_matrix(weight)
        if (scales := scale_name(checkpoint, weight)) in checkpoint:
            checkpoint.transpose(weight.name, scales)
            return loader.read_matrix(weight)
        # A plain stack is large, so the device transposes it and not the host.
        shard = weight.shard
        count, outputs, inputs = shard.shape
        stored = Shard((count, inputs, outputs), 3 - shard.axis, shard.spans, shard.stack)
        return Matrix.plain(checkpoint.read(weight._replace(shard=stored)).mT)


class GptOssMoE(MoEBlock):
    stacks_class = GptOssExperts


class GptOssForCausalLM(Decoder[GptOssConfig]):
    Config = GptOssConfig

    def build_layer(self, name: str, index: int) -> Module:
        config = self.config
        attention = Attention(
            f"{name}.self_attn",
            self.partition,
            self.rotary,
            *config.attention_sizes,
            window=config.window(index),
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
            sinks=True,
        )
        experts = GptOssMoE(
            f"{name}.mlp",
            self.partition,
            Routing(count=config.num_local_experts, per_token=config.num_experts_per_tok),
            hidden=config.hidden_size,
            inner=config.intermediate_size,
            activation=Activation(
                "clamped swiglu",
                alpha=config.swiglu_alpha,
                limit=config.swiglu_limit,
                up_offset=1.0,
            ),
            names=ExpertNames("router"),
            router_bias=True,
        )
        return LlamaLayer(name, config, attention, experts)


def _gates_above_ups(interleaved: Tensor) -> Tensor:
    return torch.cat([interleaved[:, ::2], interleaved[:, 1::2]], dim=1)
