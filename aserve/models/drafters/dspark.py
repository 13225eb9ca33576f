"""DSpark and DFlash: one pass over the newest token and some mask tokens drafts a whole block.

Their layers' context keys and values come from the target's hidden states. DFlash fills in each
mask. DSpark predicts the token after each slot, adds a bias from the token that it sampled before,
and says how likely each draft is to be accepted.
"""

from abc import abstractmethod
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from aserve.core.rope_config import Count, Size
from aserve.core.sharding import Shard
from aserve.kernels.batch import Batch
from aserve.kernels.gemm.reference import GemmInput
from aserve.layers.attention import Attention
from aserve.layers.linear import ColumnParallelLinear, Linear, UnpairedLinear
from aserve.layers.loader import Loader
from aserve.layers.mlp import MLP
from aserve.layers.module import Module, Weight
from aserve.layers.norm import ResidualNorm, RMSNorm
from aserve.layers.rotary import Rotary
from aserve.layers.small_tensor import SmallTensor
from aserve.layers.vocabulary import Embedding, LMHead
from aserve.models.base import Carry
from aserve.models.decoder import Decoder
from aserve.models.drafters.base import Drafter, DraftRound, DraftVocabulary, run_layers
from aserve.models.llama import LlamaLayer
from aserve.models.qwen import Qwen3Config


class MarkovHead(Module):
    """A bias of low rank on the logits, from the previous token. Every rank holds all of it."""

    def __init__(self, name: str, vocabulary: int, rank: int) -> None:
        self._shard = shard = Shard((vocabulary, rank))
        self._table = SmallTensor(f"{name}.markov_w1.weight", shard, None)
        self._head = SmallTensor(f"{name}.markov_w2.weight", shard, None)

    def active_parameters(self) -> float:
        return self._shard.numel

    def load(self, loader: Loader) -> None:
        super().load(loader)
        self._kernels = loader.kernels

    def embed(self, ids: Tensor) -> Tensor:
        return F.embedding(ids, self._table.values)

    def __call__(self, logits: Tensor, ids: Tensor) -> Tensor:
        tensors = self._table.values, self._head.values
        return self._kernels.add_markov_bias(logits.contiguous(), ids, *tensors)


class ConfidenceHead(Linear):
    float32_output = True

    def __init__(self, name: str, inputs: int, *, bias: bool) -> None:
        biases = [Weight(f"{name}.proj.bias", Shard((1,)))] if bias else []
        super().__init__([Weight(f"{name}.proj.weight", Shard((1, inputs)))], biases)
        self.inputs = inputs


class BlockDrafter(Drafter):
    mask_token: int
    first_slot = 0  # the one that gives the first draft
    vocabulary: DraftVocabulary
    markov: MarkovHead | None = None
    confidence: ConfidenceHead | None = None
    fc: UnpairedLinear
    context_norm: RMSNorm

    @abstractmethod
    def write_caches(self, context: GemmInput, batch: Batch) -> None:
        """Give every layer its keys and values for the target's tokens."""

    @abstractmethod
    def backbone(self, embedded: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Each slot's input to the LM head, and to the confidence head."""

    def catch_up(self, carry: Carry, batch: Batch, next_ids: Tensor) -> None:
        taps = torch.cat([carry[f"tap {depth}"] for depth in self.taps], dim=1)
        self.write_caches(GemmInput(self.context_norm.plain(self.fc(GemmInput(taps)))), batch)

    def draft(self, drafting: DraftRound) -> Tensor | None:
        batch = drafting.block()
        ids = batch.ids.view(-1, self.block)
        ids[:, 1:], newest = self.mask_token, ids[:, 0].contiguous()
        slots = slice(self.first_slot, self.first_slot + drafting.count)
        normed, states = (
            each.unflatten(0, ids.shape)[:, slots].transpose(0, 1).contiguous()
            for each in self.backbone(self.vocabulary.embed(batch.ids), batch)
        )
        all_logits = self.vocabulary.logits(normed.flatten(0, 1)).unflatten(0, normed.shape[:2])
        chain = [newest]
        for offset, logits in enumerate(all_logits, 1):
            if self.markov is not None:
                logits = self.markov(logits, chain[-1])
            chain.append(drafting.sample(logits, offset))
        if self.confidence is None:
            return None
        if self.markov is not None and self.confidence.inputs > states.shape[2]:
            states = torch.cat([states, self.markov.embed(torch.stack(chain[:-1]))], dim=2)
        return self.confidence(GemmInput(states.flatten(0, 1))).view(drafting.count, -1).T.sigmoid()


class DSparkConfig(Qwen3Config, frozen=True, kw_only=True):
    model_type: Literal["qwen3"]
    block_size: Size
    mask_token_id: Count
    target_layer_ids: tuple[int, ...]  # it reads these layers' outputs
    dflash: bool  # then a slot gives its own token, and not the next
    markov_rank: Count = 0
    markov_head_type: Literal["vanilla"] = "vanilla"
    enable_confidence_head: bool = False
    confidence_head_with_markov: bool = False


class DSpark(BlockDrafter):
    """A checkpoint of its own, with Qwen3's layers."""

    def __init__(self, config: DSparkConfig, target: Decoder[Any]) -> None:
        partition, hidden, eps = target.partition, config.hidden_size, config.rms_norm_eps
        if hidden != target.hidden_size:
            raise ValueError(f"it drafts for a hidden size of {hidden}, not {target.hidden_size}")
        if config.mask_token_id >= config.vocab_size:
            raise ValueError("mask_token_id is outside the vocabulary")
        self.taps = tuple(layer + 1 for layer in config.target_layer_ids)
        self.block, self.mask_token = config.block_size, config.mask_token_id
        self.first_slot = int(config.dflash)
        self.most_drafts = self.block - self.first_slot
        embedding = Embedding("embed_tokens", config.vocab_size, hidden, partition)
        own = embedding, LMHead("lm_head", embedding, tied=False)
        self.vocabulary = DraftVocabulary(target.vocabulary, own)
        self.fc = UnpairedLinear("fc", len(self.taps) * hidden, hidden, partition)
        self.context_norm = RMSNorm("hidden_norm", hidden, eps)
        rotary, self._layers = Rotary(config.rope, config.head_size), []
        for index in range(config.num_hidden_layers):
            name, window = f"layers.{index}", config.window(index)
            attention = Attention(
                f"{name}.self_attn", partition, rotary, *config.attention_sizes,
                window=window and window + self.block, qkv_bias=config.attention_bias,
                output_bias=config.attention_bias, qk_norm=config.norm,
            )  # fmt: skip
            mlp = MLP(f"{name}.mlp", hidden, config.intermediate_size, partition)
            self._layers.append(LlamaLayer(name, config, attention, mlp))
        self._norm = ResidualNorm("norm", hidden, eps)
        # A second copy of these weights: one GEMM then serves all layers, and reads no `q_proj`.
        outputs = [each for layer in self.find(Attention) for each in layer.key_value_outputs]
        self._keys_values = ColumnParallelLinear(hidden, outputs, bias=config.attention_bias)
        if rank := config.markov_rank:
            self.markov = MarkovHead("markov_head", config.vocab_size, rank)
        if config.enable_confidence_head:
            inputs = hidden + rank * config.confidence_head_with_markov
            self.confidence = ConfidenceHead("confidence_head", inputs, bias=True)

    def write_caches(self, context: GemmInput, batch: Batch) -> None:
        parts = self._keys_values(context).chunk(len(self._layers), dim=1)
        for attention, part in zip(self.find(Attention), parts, strict=True):
            attention.write_cache(part, batch)

    def backbone(self, embedded: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        normed = self._norm(*run_layers(self._layers, embedded, batch), "plain")[0].plain
        assert normed is not None
        return normed, normed
