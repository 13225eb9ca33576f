"""EAGLE-3: one Llama layer drafts from three target layers' states, in a small vocabulary."""

from typing import Any, Literal

import torch
from torch import Tensor

from aserve.core.errors import StartupError
from aserve.core.rope_config import Count, Size
from aserve.core.sharding import Shard
from aserve.kernels.batch import Batch
from aserve.kernels.gemm.reference import GemmInput
from aserve.layers.attention import Attention
from aserve.layers.linear import UnpairedLinear
from aserve.layers.loader import Loader
from aserve.layers.mlp import MLP
from aserve.layers.norm import ResidualNorm, RMSNorm
from aserve.layers.rotary import Rotary
from aserve.layers.small_tensor import SmallTensor
from aserve.layers.vocabulary import Embedding, LMHead
from aserve.models.base import Carry
from aserve.models.decoder import ATTENTION_KINDS, Decoder
from aserve.models.drafters.base import DraftVocabulary, JoinedNorms, SerialDrafter
from aserve.models.llama import LlamaConfig


class Eagle3Config(LlamaConfig, frozen=True, kw_only=True):
    layer_kinds = ATTENTION_KINDS

    model_type: Literal["llama", "qwen3"]
    num_hidden_layers: Literal[1]
    draft_vocab_size: Size | None = None
    target_hidden_size: Size | None = None
    eagle_aux_hidden_state_layer_ids: tuple[Count, ...] | None = None  # it reads their inputs
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False  # whether the next pass takes the state after the final norm


class Eagle3(SerialDrafter):
    most_drafts = 5

    def __init__(self, config: Eagle3Config, target: Decoder[Any]) -> None:
        self._config, partition, depth = config, target.partition, len(target.layers)
        self.state_width = hidden = config.hidden_size
        self.taps = config.eagle_aux_hidden_state_layer_ids or (2, depth // 2, depth - 3)
        width, eps = config.target_hidden_size or hidden, config.rms_norm_eps
        if width != target.hidden_size:
            raise ValueError(f"it drafts for a hidden size of {width}, not {target.hidden_size}")
        self._vocabulary_size, drafted = config.vocab_size, config.draft_vocab_size
        embedding = Embedding("embed_tokens", config.vocab_size, hidden, partition)
        small = Embedding("embed_tokens", drafted or config.vocab_size, hidden, partition)
        own = embedding, LMHead("lm_head", small, tied=False)
        self.vocabulary = DraftVocabulary(target.vocabulary, own)
        self._offsets = None
        if drafted and drafted != config.vocab_size:
            self._offsets = SmallTensor("d2t", Shard((drafted,)), torch.int64)
        taps = range(len(self.taps))
        self._tap_norms = [RMSNorm(f"fc_norm.{n}", width, eps) for n in taps if config.fc_norm]
        self._joint_norm = None
        if config.norm_before_fc:
            self._joint_norm = RMSNorm("input_norm", len(taps) * width, eps)
        self._fc = UnpairedLinear("fc", len(taps) * width, hidden, partition)
        self._join = JoinedNorms(
            RMSNorm("layers.0.input_layernorm", hidden, eps),
            RMSNorm("layers.0.hidden_norm", hidden, eps),
        )
        self._attention = Attention(
            "layers.0.self_attn",
            partition,
            Rotary(config.rope, config.head_size),
            *config.attention_sizes,
            inputs=2 * hidden,
            window=config.window(0),
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
            qk_norm=config.norm if config.model_type == "qwen3" else None,
        )
        self._mlp_norm = ResidualNorm("layers.0.post_attention_layernorm", hidden, eps)
        inner = config.intermediate_size
        self._mlp = MLP("layers.0.mlp", hidden, inner, partition, bias=config.mlp_bias)
        self._norm = ResidualNorm("norm", hidden, eps)

    def declared_name(self, stored: str) -> str:
        """The authors call their layer `midlayer`."""
        return stored.removeprefix("model.").replace("midlayer.", "layers.0.")

    def load(self, loader: Loader) -> None:
        super().load(loader)
        if self._offsets is not None:  # `d2t` holds how far each draft id lies from its real one
            offsets = self._offsets.values
            own = torch.arange(len(offsets), dtype=torch.int32, device=offsets.device)
            ids = offsets + own
            if ids.min() < 0 or ids.max() >= self._vocabulary_size:
                raise StartupError("The drafter's tensor d2t names tokens outside the vocabulary.")
            self.columns = own.new_full((self._vocabulary_size,), -1).index_copy_(0, ids, own)

    def catch_up(self, carry: Carry, batch: Batch, next_ids: Tensor) -> Tensor:
        taps = [carry[f"tap {depth}"] for depth in self.taps]
        if self._tap_norms:
            taps = [norm.plain(tap) for norm, tap in zip(self._tap_norms, taps, strict=True)]
        joined = torch.cat(taps, dim=1)
        if self._joint_norm is not None:
            joined = self._joint_norm.plain(joined)
        return self.advance(self._fc(GemmInput(joined)), next_ids, batch)

    def advance(self, states: Tensor, next_ids: Tensor, batch: Batch) -> Tensor:
        joined = self._join(self.vocabulary.embed(next_ids), states)
        if self._config.norm_before_residual:
            states = joined[:, self.state_width :].contiguous()
        x = self._attention(GemmInput(joined), batch)
        if batch.needed is not None:
            x, states = x[batch.needed], states[batch.needed]
        mlp_input, residual = self._mlp_norm(x, states, self._mlp.takes, self._mlp.first_linear)
        output, total = self._norm(self._mlp(mlp_input), residual, "plain")
        assert output.plain is not None
        return output.plain if self._config.norm_output else total

    def logits(self, states: Tensor) -> Tensor:
        return self.vocabulary.logits(
            states if self._config.norm_output else self._norm.plain(states)
        )
