"""What one rank holds and what it says to its stage, worked out from the config alone.

The loader reads the tensors listed here and no others, and the warm-up is held to the collectives.
"""

import math
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from aserve.core.errors import StartupError
from aserve.core.expert_config import ExpertConfig
from aserve.core.model_config import LatentConfig, ModelConfig
from aserve.core.options import Options
from aserve.core.placement import Placement
from aserve.core.sharding import Shard, scaled, shifted, split_aligned, split_evenly, split_heads

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"


class Collective(NamedTuple):
    operation: Literal["all-reduce", "all-reduce + norm", "all-gather", "all-to-all"]
    site: str
    width: int  # of each token's result

    def __str__(self) -> str:
        return f"{self.operation} of {self.width} at {self.site}"


class ExpertShare(NamedTuple):
    """Which experts a rank holds, in every layer that has them."""

    peers: range  # the stage's members that hold the same inner part of the other experts
    place: int  # this rank's, among them
    spread: list[range]  # the experts of each
    folded: int  # shared experts that lie behind the routed ones, and cost no launch of their own

    @property
    def own(self) -> range:
        return self.spread[self.place]


@dataclass(slots=True)
class RankPlan:
    cuts: dict[str, Shard] = field(default_factory=dict)  # by the tensor's name in the checkpoint
    collectives: list[Collective] = field(default_factory=list)  # of a step that samples
    replicated: list[str] = field(default_factory=list)  # the kinds of linear in no pair
    cached_per_token: int = 0  # numbers, over all the rank's layers
    experts: ExpertShare | None = None

    @property
    def parameters(self) -> int:
        return sum(math.prod(cut.held) for cut in self.cuts.values())


def plan_rank(config: ModelConfig, options: Options, placement: Placement) -> RankPlan:
    planner = _Planner(config, options, placement)
    if placement.embeds:
        planner.vocabulary(EMBEDDING)
        planner.collective("all-reduce", EMBEDDING, config.hidden_size)
    for index in placement.layers:
        planner.layer(index)
    planner.collective("all-reduce", "stage output", config.hidden_size)
    if placement.samples:
        planner.whole("model.norm.weight", config.hidden_size)
        planner.vocabulary(EMBEDDING if config.tie_word_embeddings else HEAD)
        planner.collective("all-gather", HEAD, config.vocab_size)
    return planner.plan


class _Planner:
    def __init__(self, config: ModelConfig, options: Options, placement: Placement) -> None:
        self.plan = RankPlan()
        self._config = config
        self._options = options
        self._placement = placement
        self.plan.experts = self._share_experts()

    def layer(self, index: int) -> None:
        config, name = self._config, f"model.layers.{index}"
        # A stage's first input is whole already.
        self._norm(f"{name}.input_layernorm", reduces=index != self._placement.layers.start)
        if config.latent is None:
            self._attention(f"{name}.self_attn")
        else:
            self._latent_attention(f"{name}.self_attn", config.latent)
        self._norm(f"{name}.post_attention_layernorm", reduces=True)
        if config.experts is None or index not in config.experts.layers:
            self._mlp(f"{name}.mlp", config.intermediate_size)
        else:
            self._experts(f"{name}.{config.experts.block}", config.experts)

    def vocabulary(self, name: str) -> None:
        self._column(name, self._config.vocab_size, self._share(self._config.vocab_size), False)

    def whole(self, name: str, *shape: int) -> None:
        self.plan.cuts[name] = Shard(shape)

    def collective(self, *fields: str | int) -> None:
        if self._placement.width > 1:
            self.plan.collectives.append(Collective._make(fields))

    def _norm(self, name: str, *, reduces: bool) -> None:
        self.whole(f"{name}.weight", self._config.hidden_size)
        if reduces:
            self.collective("all-reduce + norm", name, self._config.hidden_size)

    def _attention(self, name: str) -> None:
        config, size = self._config, self._config.head_dim
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        self._refuse_more_ranks_than(heads, "attention heads")
        own = split_heads(heads, kv_heads, self._placement.width)[self._placement.member]
        queries, keys = (scaled(span, size) for span in own)
        self._column(f"{name}.q_proj", heads * size, queries, config.qkv_bias)
        self._column(f"{name}.k_proj", kv_heads * size, keys, config.qkv_bias)
        self._column(f"{name}.v_proj", kv_heads * size, keys, config.qkv_bias)
        self._row(f"{name}.o_proj", heads * size, queries, config.output_bias)
        if config.qk_norm:
            self.whole(f"{name}.q_norm.weight", size)
            self.whole(f"{name}.k_norm.weight", size)
        self.plan.cached_per_token += 2 * len(keys)

    def _latent_attention(self, name: str, sizes: LatentConfig) -> None:
        heads, rope = self._config.num_attention_heads, self._config.head_dim
        self._refuse_more_ranks_than(heads, "attention heads")
        own = split_evenly(heads, self._placement.width)[self._placement.member]
        key, value, rank = sizes.qk_nope_head_dim, sizes.v_head_dim, sizes.kv_lora_rank

        def by_head(projection: str, size: int, inputs: int) -> None:
            cut = Shard((heads * size, inputs), 0, (scaled(own, size),))
            self.plan.cuts[f"{name}.{projection}.weight"] = cut

        if sizes.q_lora_rank:
            self._unpaired(f"{name}.q_a_proj", sizes.q_lora_rank)
            self.whole(f"{name}.q_a_layernorm.weight", sizes.q_lora_rank)
            by_head("q_b_proj", key + rope, sizes.q_lora_rank)
        else:
            by_head("q_proj", key + rope, self._config.hidden_size)
        self._unpaired(f"{name}.kv_a_proj_with_mqa", rank + rope)
        self.whole(f"{name}.kv_a_layernorm.weight", rank)
        by_head("kv_b_proj", key + value, rank)
        self._row(f"{name}.o_proj", heads * value, scaled(own, value), False)
        self.plan.cached_per_token += rank + rope

    def _mlp(self, name: str, inner: int) -> None:
        span, bias = self._share_inner(inner, 1), self._config.mlp_bias
        self._column(f"{name}.gate_proj", inner, span, bias)
        self._column(f"{name}.up_proj", inner, span, bias)
        self._row(f"{name}.down_proj", inner, span, bias)

    def _experts(self, name: str, experts: ExpertConfig) -> None:
        count, inner, hidden = experts.count, experts.inner_size, self._config.hidden_size
        span, cuts, share = (
            self._share_inner(inner, self._options.ep),
            self.plan.cuts,
            self.plan.experts,
        )
        assert share is not None

        def expert(name: str, inner: int, *spans: range) -> None:
            gate, up, down = (f"{name}.{each}.weight" for each in experts.projections)
            cuts[gate] = cuts[up] = Shard((inner, hidden), 0, spans)
            cuts[down] = Shard((hidden, inner), 1, spans)

        self._unpaired(f"{name}.{experts.router}", count)
        if experts.sigmoid:
            self.whole(f"{name}.{experts.router}.e_score_correction_bias", count)
        if experts.projections:
            for index in share.own:
                expert(f"{name}.experts.{index}", inner, span)
        else:
            both = (span, shifted(span, inner))
            cuts[f"{name}.input_linear.weight"] = Shard(
                (count, 2 * inner, hidden), 1, both, share.own
            )
            cuts[f"{name}.output_linear.weight"] = Shard(
                (count, hidden, inner), 2, (span,), share.own
            )
        if share.folded:
            spans = (shifted(span, n * inner) for n in range(share.folded))
            expert(f"{name}.shared_experts", experts.shared * inner, *spans)
        elif experts.shared:
            self._mlp(f"{name}.shared_experts", experts.shared * inner)
        for phase in ("dispatch", "combine") if len(share.peers) > 1 else ():
            self.collective("all-to-all", f"{name} {phase}", hidden)

    def _share_experts(self) -> ExpertShare | None:
        config, ep, member = self._config, self._options.ep, self._placement.member
        count = config.experts.count if config.experts else 0
        if ep > max(count, 1):
            raise StartupError(f"ep={ep} is too many: this model has {count} experts. Use tp.")
        if config.experts is None:
            return None
        # A checkpoint may quantize its shared experts unlike the others.
        folded = config.experts.shared if ep == 1 and config.quantization is None else 0
        peers = shifted(range(ep), member // ep * ep)
        return ExpertShare(peers, member % ep, split_evenly(count, ep), folded)

    def _column(self, name: str, outputs: int, span: range, bias: bool) -> None:
        self.plan.cuts[f"{name}.weight"] = Shard((outputs, self._config.hidden_size), 0, (span,))
        if bias:
            self.plan.cuts[f"{name}.bias"] = Shard((outputs,), 0, (span,))

    def _row(self, name: str, inputs: int, span: range, bias: bool) -> None:
        self.plan.cuts[f"{name}.weight"] = Shard((self._config.hidden_size, inputs), 1, (span,))
        if bias and self._placement.member == 0:  # the ranks' results are added up
            self.whole(f"{name}.bias", self._config.hidden_size)

    def _unpaired(self, name: str, outputs: int) -> None:
        """A linear whose whole result every rank needs."""
        if self._options.shard_all_unprocessed:
            self._column(name, outputs, self._share(outputs), False)
            self.collective("all-gather", name, outputs)
            return
        self.whole(f"{name}.weight", outputs, self._config.hidden_size)
        if (kind := name.split(".", 3)[3]) not in self.plan.replicated:
            self.plan.replicated.append(kind)

    def _share(self, size: int) -> range:
        self._refuse_more_ranks_than(size, "rows in one of its tensors")
        return split_aligned(size, self._placement.width)[self._placement.member]

    def _share_inner(self, size: int, together: int) -> range:
        """Of a feed-forward block, where `together` neighbouring ranks take the same part."""
        grain = self._config.quantization.grain if self._config.quantization else 1
        what = "rows" if grain == 1 else "quantized blocks"
        count, ways = -(-size // grain), self._placement.width // together
        if ways > count:
            raise StartupError(
                f"tp={self._placement.width} is too many: it would cut a feed-forward block of "
                f"{count} {what} {ways} ways. Use a lower tp with more pp or, for experts, more ep."
            )
        return split_aligned(size, ways, grain)[self._placement.member // together]

    def _refuse_more_ranks_than(self, count: int, what: str) -> None:
        if self._placement.width > count:
            raise StartupError(
                f"tp={self._placement.width} is too many: this model has {count} {what}. Any tp "
                f"up to {count} works, with any pp up to {self._config.num_hidden_layers}."
            )
