"""What Gemma 4 adds to a Gemma layer: experts beside the MLP, and per-layer embeddings."""

import math
from collections.abc import Iterator

import torch.nn.functional as F
from torch import Tensor
from torch.nn import Parameter

from aserve.core.collective import Collective
from aserve.core.sharding import Shard
from aserve.kernels.activation.reference import GEGLU
from aserve.kernels.batch import Batch
from aserve.kernels.experts.reference import Choices, Routing
from aserve.kernels.gemm.reference import GemmInput
from aserve.layers.attention import Attention, CacheSharingAttention
from aserve.layers.linear import ReplicatedLinear, UnpairedLinear
from aserve.layers.loader import Loader
from aserve.layers.mlp import MLP
from aserve.layers.module import Module, Weight
from aserve.layers.norm import OutputNorm, RMSNorm
from aserve.layers.partition import Partition
from aserve.layers.small_tensor import SmallTensor
from aserve.models.gemma import GemmaConfig, GemmaLayer
from aserve.moe.block import MoEBlock
from aserve.moe.stacks import ExpertNames


class RouterNorm(RMSNorm):
    """Its weight is the router's `scale` over the square root of the hidden size."""

    def __init__(self, router: str, size: int, eps: float) -> None:
        super().__init__(router, size, eps)
        self._declared = self._declared._replace(name=f"{router}.scale")

    def load(self, loader: Loader) -> None:
        super().load(loader)
        self.weight = Parameter(self.weight.float() * len(self.weight) ** -0.5, requires_grad=False)


class Gemma4MoE(MoEBlock):
    """Each expert's share of a token is multiplied by a learned factor."""

    def __init__(
        self, layer: str, partition: Partition, routing: Routing, hidden: int, inner: int
    ) -> None:
        names = ExpertNames("router.proj")
        super().__init__(
            layer, partition, routing, hidden=hidden, inner=inner, activation=GEGLU, names=names
        )
        self._factors = SmallTensor(f"{layer}.router.per_expert_scale", Shard((routing.count,)))

    def _choose(self, logits: Tensor, ids: Tensor | None) -> Choices:
        experts, shares = super()._choose(logits, ids)
        return Choices(experts, shares * self._factors.values[experts])


class Gemma4Layer(GemmaLayer):
    """A Gemma layer, then h + norm(projection(gelu(gate(h)) * embedding)), times a scalar."""

    def __init__(
        self,
        name: str,
        config: GemmaConfig,
        partition: Partition,
        attention: Attention | CacheSharingAttention,
        mlp: MLP,
        experts: Gemma4MoE | None,
        embedded: int,  # the width of the layer's own embedding, if it has one
    ) -> None:
        super().__init__(name, config, attention, mlp)
        hidden, eps = config.hidden_size, config.rms_norm_eps
        self.experts = None
        if experts is not None:
            self.mlp_output_norm = OutputNorm(f"{name}.post_feedforward_layernorm_1", hidden, eps)
            self.experts = experts
            self.router_norm = RouterNorm(f"{name}.router", hidden, eps)
            self.experts_norm = RMSNorm(f"{name}.pre_feedforward_layernorm_2", hidden, eps)
            self.experts_output_norm = OutputNorm(
                f"{name}.post_feedforward_layernorm_2", hidden, eps
            )
            self.sum_norm = RMSNorm(f"{name}.post_feedforward_layernorm", hidden, eps)
        if embedded:
            gate, projection = f"{name}.per_layer_input_gate", f"{name}.per_layer_projection"
            self.gate = UnpairedLinear(gate, hidden, embedded, partition)
            self.projection = UnpairedLinear(projection, embedded, hidden, partition)
            self.projection_norm = RMSNorm(f"{name}.post_per_layer_input_norm", hidden, eps)
        self.scalar = SmallTensor(f"{name}.layer_scalar", Shard((1,)), None)

    def __call__(
        self,
        x: Tensor,
        residual: Tensor | None,
        batch: Batch,
        needed: Tensor | None,
        own: Tensor | None = None,  # the layer's own embedding of each token
    ) -> tuple[Tensor, Tensor]:
        x, residual = GemmaLayer.__call__(self, x, residual, batch, needed)
        if own is not None:
            residual = x + residual
            gate = F.gelu(self.gate(GemmInput(residual)), approximate="tanh")
            gated = gate * (own if needed is None else own[needed])
            x = self.projection_norm.plain(self.projection(GemmInput(gated)))
        return x * self.scalar.values, residual * self.scalar.values

    def feed_forward(self, normed: GemmInput, residual: Tensor) -> Tensor:
        dense = self.mlp_output_norm(self.mlp(normed))
        if self.experts is None:
            return dense
        routed = self.experts(
            self.experts_norm.normalize(residual, self.experts.takes),
            self.router_norm.normalize(residual, "plain"),
        )
        return self.sum_norm.plain(dense + self.experts_output_norm(routed))


class PerLayerEmbedding(Module):
    """Each token's embeddings for all layers, side by side. Ranks split the table's columns."""

    def __init__(
        self, config: GemmaConfig, partition: Partition, vocabulary: int, width: int
    ) -> None:
        self._width, self._total = width, config.num_hidden_layers * width
        shard = Shard((vocabulary, self._total), 1, (partition.outputs(self._total),))
        self._declared = Weight("model.embed_tokens_per_layer.weight", shard)
        projection = "model.per_layer_model_projection"
        self._projection = ReplicatedLinear(projection, config.hidden_size, self._total)
        self._norm = RMSNorm("model.per_layer_projection_norm", width, config.rms_norm_eps)

    def weights(self) -> Iterator[Weight]:
        yield self._declared
        yield from super().weights()

    def collectives(self) -> Iterator[Collective]:
        yield Collective("all-gather", self._declared.stem, self._total)

    def load(self, loader: Loader) -> None:
        super().load(loader)
        self._table = loader.checkpoint.read(self._declared)
        self._gather = loader.group.gatherer(self._declared.stem, self._total)

    def look_up(self, ids: Tensor) -> Tensor:
        return self._gather(F.embedding(ids, self._table)) * math.sqrt(self._width)

    def mix(self, looked_up: Tensor, hidden: Tensor) -> Tensor:
        """Add a projection of the token's ordinary embedding."""
        projected = self._projection(GemmInput(hidden)) / math.sqrt(hidden.shape[1])
        normed = self._norm.plain(projected.view(-1, self._width)).view_as(looked_up)
        return (normed + looked_up) * math.sqrt(0.5)
