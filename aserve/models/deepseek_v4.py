"""DeepSeek V4: attention over a window and a compressed cache, experts, and four residual streams.

Layers attend to the window alone, also to all entries of 128 tokens each, or also to the entries of
4 tokens that an indexer picks. The first layers choose their experts by token id.
"""

import re
from collections.abc import Callable
from typing import ClassVar, Literal

import torch
from torch import Tensor

from aserve.core.rope_config import Count, PositionSettings, Positive, RopeConfig, Size
from aserve.kernels.activation.reference import Activation
from aserve.kernels.batch import Batch
from aserve.kernels.experts.reference import Routing
from aserve.kernels.hyper_connection.reference import Streams
from aserve.layers.compressed_attention import CompressedAttention, CompressedSizes
from aserve.layers.compressor import Compressor
from aserve.layers.hyper_connection import Collapse, HyperConnected, StreamSettings
from aserve.layers.indexer import Indexer, IndexerSizes
from aserve.layers.loader import Loader
from aserve.layers.module import Module
from aserve.layers.partition import Partition
from aserve.layers.rotary import Rotary
from aserve.models.base import Carry
from aserve.models.decoder import Decoder, DecoderConfig
from aserve.moe.block import MoEBlock
from aserve.moe.stacks import ExpertNames

WINDOW = "sliding_attention"
SPARSE = "compressed_sparse_attention"
HEAVY = "heavily_compressed_attention"
_KINDS = {0: WINDOW, 4: SPARSE, 128: HEAVY}  # by the makers' `compress_ratios`
# From the makers' names, and from the mixture that `save_pretrained` writes, to the declared ones.
_RENAMES = [
    (re.compile(stored), declared)
    for stored, declared in {
        r"^(?!model\.|lm_head\.)": "model.",
        r"^model\.head\.": "lm_head.",
        r"^model\.embed\.": "model.embed_tokens.",
        r"\.hc_head\.hc_": ".hc_head_",
        r"\.attn\.norm\.": ".attn.kv_norm.",
        r"\.gate\.bias$": ".gate.e_score_correction_bias",
        # The names of transformers' linears, which LoRA adapters use.
        r"\.self_attn\.": ".attn.",
        r"\.mlp\.": ".ffn.",
        r"compressor\.indexer\.(?=kv_proj|gate_proj)": "indexer.compressor.",
        r"compressor\.indexer\.(scorer\.)?": "indexer.",
        r"compressor\.gate_proj": "compressor.wgate",
        r"\.([qo]_[ab]|kv)_proj\.": r".w\1.",
    }.items()
]


class DeepseekV4Config(DecoderConfig, frozen=True, kw_only=True):
    """The makers and transformers describe the layers by different keys. Either will do."""

    layer_kinds: ClassVar[tuple[str, ...]] = WINDOW, SPARSE, HEAVY

    intermediate_size: Size = 1  # there is no dense MLP
    num_key_value_heads: Literal[1] | None = 1
    head_dim: Size | None = 512
    qk_rope_head_dim: Size | None = None
    q_lora_rank: Size = 1024
    o_groups: Size = 8
    o_lora_rank: Size = 1024
    sliding_window: Size = 128
    compress_ratios: tuple[Literal[0, 4, 128], ...] | None = None  # or `layer_types`
    compress_rates: dict[str, Size] | None = None
    compress_rope_theta: Positive = 160000.0
    index_n_heads: Size = 64
    index_head_dim: Size = 128
    index_topk: Size = 512
    hc_mult: Size = 4
    hc_sinkhorn_iters: Size = 20
    hc_eps: Positive = 1e-6
    num_hash_layers: Count = 3
    mlp_layer_types: tuple[Literal["hash_moe", "moe"], ...] | None = None
    moe_intermediate_size: Size
    n_routed_experts: Size
    n_shared_experts: Literal[1] = 1
    num_experts_per_tok: Size = 6
    scoring_func: Literal["sqrtsoftplus"] = "sqrtsoftplus"
    norm_topk_prob: Literal[True] = True
    routed_scaling_factor: float = 1.5
    swiglu_limit: Positive = 10.0
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False
    dspark_block_size: Count = 0
    dspark_target_layer_ids: tuple[Count, ...] = ()
    dspark_noise_token_id: Count = 0
    dspark_markov_rank: Size = 256

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_every_layer("compress_ratios", "mlp_layer_types")
        if self.rotary_size % 2 or self.rotary_size > min(self.head_size, self.index_head_dim):
            raise ValueError(f"{self.rotary_size} numbers of each head cannot be rotated in pairs")

    @property
    def rotary_size(self) -> int:
        if self.partial_rotary_factor:
            return int(self.head_size * self.partial_rotary_factor)
        return self.qk_rope_head_dim or self.head_size // 8

    @property
    def dspark_layers(self) -> int:
        """`num_nextn_predict_layers` says 1 in the published configs, and does not count them."""
        return max(len(self.compress_ratios or ()) - self.num_hidden_layers, 0) or 3

    def kind(self, layer: int) -> str:
        if self.layer_types:
            return self.layer_types[layer]
        if self.compress_ratios:
            return _KINDS[self.compress_ratios[layer]]
        return SPARSE if layer > 2 and layer % 2 else HEAVY

    def routes_by_id(self, layer: int) -> bool:
        kinds = self.mlp_layer_types
        return kinds[layer] == "hash_moe" if kinds else layer < self.num_hash_layers

    def rope_of(self, use: Literal["main", "compress"]) -> RopeConfig:
        """Only layers with a compressor are scaled, and YaRN does not amplify their angles."""
        written = self.rope_scaling or self.rope_parameters or {}
        if "main" in written and "compress" in written:
            settings = written[use]
        elif use == "main":
            settings = {"rope_theta": self.rope_theta}
        else:
            settings = (
                {"attention_factor": 1.0} | written | {"rope_theta": self.compress_rope_theta}
            )
        limit = self.max_position_embeddings
        return PositionSettings(max_position_embeddings=limit, rope_parameters=settings).rope


class DeepseekV4Layer(Module):
    def __init__(
        self, name: str, settings: StreamSettings, attention: CompressedAttention, experts: MoEBlock
    ) -> None:
        self.attention = HyperConnected(f"{name}.hc_attn", f"{name}.attn_norm", settings, attention)
        self.experts = HyperConnected(f"{name}.hc_ffn", f"{name}.ffn_norm", settings, experts)

    def __call__(self, streams: Streams, batch: Batch, needed: Tensor | None) -> Streams:
        streams = self.attention(streams, batch=batch)
        if needed is None:
            return self.experts(streams, ids=batch.ids)
        kept = (None if part is None else part[needed] for part in streams[1:])
        return self.experts(Streams(streams.values[needed], *kept), ids=batch.ids[needed])


class DeepseekV4ForCausalLM(Decoder[DeepseekV4Config]):
    Config = DeepseekV4Config
    partial_sums = False

    def __init__(self, config: DeepseekV4Config, partition: Partition) -> None:
        hidden, count, eps = config.hidden_size, config.hc_mult, config.rms_norm_eps
        self.streams = StreamSettings(hidden, count, config.hc_sinkhorn_iters, config.hc_eps, eps)
        self._main = Rotary(config.rope_of("main"), config.rotary_size)
        self._scaled = Rotary(config.rope_of("compress"), config.rotary_size)
        super().__init__(config, partition)
        self.carry = {"hidden": count * hidden}

    def build_norm(self) -> Collapse:
        return Collapse("model.hc_head", self.norm_name, self.streams, last=True)

    def build_layer(self, name: str, index: int) -> Module:
        config = self.config
        attention = self.build_attention(f"{name}.attn", config.kind(index), config.sliding_window)
        experts = self.build_experts(f"{name}.ffn", by_id=config.routes_by_id(index))
        return DeepseekV4Layer(name, self.streams, attention, experts)

    def build_experts(self, name: str, *, by_id: bool) -> MoEBlock:
        config = self.config
        routing = Routing(
            count=config.n_routed_experts,
            per_token=config.num_experts_per_tok,
            scoring="sqrtsoftplus",
            scale=config.routed_scaling_factor,
            table_rows=config.vocab_size if by_id else 0,
            float32=True,
        )
        return MoEBlock(
            name,
            self.partition,
            routing,
            hidden=config.hidden_size,
            inner=config.moe_intermediate_size,
            activation=Activation("clamped swiglu", limit=config.swiglu_limit),
            names=ExpertNames(projections=("w1", "w3", "w2")),
            shared_width=config.moe_intermediate_size,
        )

    def build_attention(self, name: str, kind: str, window: int) -> CompressedAttention:
        config, partition = self.config, self.partition
        hidden, rank, eps = config.hidden_size, config.q_lora_rank, config.rms_norm_eps

        def compressor(owner: str, size: int) -> Compressor:
            ratio = (config.compress_rates or {}).get(kind, 4 if kind == SPARSE else 128)
            return Compressor(
                f"{owner}.compressor", partition, self._scaled,
                hidden=hidden, size=size, ratio=ratio, overlaps=kind == SPARSE, eps=eps,
            )  # fmt: skip

        indexer = None
        if kind == SPARSE:
            own, size = f"{name}.indexer", config.index_head_dim
            index = IndexerSizes(hidden, rank, config.index_n_heads, size, config.index_topk)
            indexer = Indexer(own, partition, index, compressor(own, size))
        sizes = CompressedSizes(
            hidden, config.num_attention_heads, config.head_size, rank, config.o_groups,
            config.o_lora_rank, window,
        )  # fmt: skip
        if kind == WINDOW:
            return CompressedAttention(name, partition, self._main, sizes, eps, None, None)
        entries = compressor(name, config.head_size)
        return CompressedAttention(name, partition, self._scaled, sizes, eps, entries, indexer)

    @property
    def built_in_drafter(self) -> Literal["dspark"] | None:
        config = self.config
        return "dspark" if config.dspark_block_size and config.dspark_target_layer_ids else None

    def declared_name(self, stored: str) -> str:
        for pattern, declared in _RENAMES:
            stored = pattern.sub(declared, stored)
        return stored

    def load_stage(self, loader: Loader, on_layer: Callable[[int], None]) -> None:
        super().load_stage(loader, on_layer)
        self._expand = loader.kernels.expand_streams

    def embed(self, ids: Tensor) -> Carry:
        return {"hidden": super().embed(ids)["hidden"].repeat(1, self.config.hc_mult)}

    def forward(self, carry: Carry, batch: Batch, out: Carry) -> None:
        streams, needed = Streams(carry["hidden"]), batch.needed
        for index, layer in zip(self._held, self.layer_calls(carry), strict=True):
            streams = layer(streams, batch, needed if index == self._held[-1] else None)
            if (tap := f"tap {index + 1}") in out:
                streams = Streams(self._expand(streams))
                torch.mean(streams.values.unflatten(1, (self.config.hc_mult, -1)), 1, out=out[tap])
        out["hidden"][slice(None) if needed is None else needed] = self._expand(streams)
