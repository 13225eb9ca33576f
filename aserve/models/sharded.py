"""One rank's part of a model, and all that follows from its modules before any weight is read."""

from collections.abc import Collection
from dataclasses import replace

from aserve.core.cache_layout import PagedSpec, lay_out_cache
from aserve.core.collective import Collective
from aserve.core.drafter_source import DrafterSource
from aserve.core.errors import StartupError
from aserve.core.model_config import ModelConfig
from aserve.core.options import Options
from aserve.core.placement import Mesh, check_layout, split_layers
from aserve.core.vector_layout import lay_out_vectors
from aserve.layers.linear import Linear
from aserve.layers.mixer import PagedCache
from aserve.layers.module import Module
from aserve.layers.partition import Partition
from aserve.layers.recurrent import RecurrentMixer
from aserve.layers.vocabulary import LMHead
from aserve.models.base import Model
from aserve.models.building import build_model, with_formats_of
from aserve.models.drafters.base import Drafter
from aserve.models.drafters.choice import build_drafter
from aserve.models.work import DraftWork, TokenWork
from aserve.moe.block import MoEBlock
from aserve.moe.stacks import ExpertStacks

# Stored beside a linear's weight by quantization tools, or by old releases of transformers.
_COMPANIONS = ("scale", "_scale_inv", "_scale_2", "_packed", "_shape", "_zero_point", "inv_freq")
_MXFP4_STACKS = ("_proj_blocks", "_proj_scales")
_INT4 = (".qweight", ".qzeros", ".scales", "g_idx")


class ShardedModel:
    def __init__(
        self, config: ModelConfig, options: Options, rank: int, source: DrafterSource | None = None
    ) -> None:
        check_layout(config, options)
        self._config = config
        self.placement = placement = Mesh.of(options).place(rank)
        partition = Partition(
            rank=placement.tp_rank,
            group=placement.group,
            tp=options.tp,
            ep=options.ep,
            shard_unpaired=options.shard_all_unprocessed,
            fp8_cache=options.kv_cache_dtype == "fp8",
        )
        partition = with_formats_of(config, partition)
        self.model = model = build_model(config, partition)
        self.moe_block = next(model.find(MoEBlock), None)  # from any stage: all have its sizes
        if options.ep > 1 and self.moe_block is None:
            raise StartupError(f"ep={options.ep} is too many: this model has 0 experts. Use tp.")
        # Shards may be uneven, so stages and cache groups follow the first rank's for all to agree.
        first = build_model(config, replace(partition, rank=0)) if partition.rank else model
        stages = split_layers(len(model.layers), first.head_cost(), options.pp, model.last_together)
        self.layers = stages[placement.stage]
        specs, agreed = _cache_specs(model, stages), _cache_specs(first, stages)
        if not any(specs):
            raise StartupError("Models with no attention layer are not supported.")
        self.drafter: Drafter | None = None  # on the last stage
        self.draft_work: DraftWork | None = None
        if source is not None:
            drafter = build_drafter(source, model)
            self.drafter = drafter if placement.samples else None
            works = TokenWork.of(model), TokenWork.of(drafter)
            self.draft_work = DraftWork(*works, drafter.block, drafter.most_drafts)
            specs[-1] += _specs(drafter)
            agreed[-1] += _specs(drafter if first is model else build_drafter(source, first))
        if len({spec.kind == "vectors" for caches in specs for spec in caches}) > 1:
            raise StartupError("DeepSeek V3.2 and V4 share a cache with no other family's drafter.")
        context = min(options.max_model_len or config.context_length, config.context_length)
        if any(spec.kind == "vectors" for spec in specs[0]):
            self.cache_layout = lay_out_vectors(specs, placement.stage)
        else:
            self.cache_layout = lay_out_cache(specs, placement.stage, context, agreed)
        self.recurrent = any(model.find(RecurrentMixer))  # on any stage
        model.keep_stage(placement, self.layers)

    @property
    def modules(self) -> list[Module]:
        return [each for each in (self.model, self.drafter) if each is not None]

    @property
    def collectives(self) -> list[Collective]:
        """Those of a step that samples, in order."""
        issued = self.model.collectives()
        return [each for each in issued if self.placement.mesh.tp > 1 or each.among_experts]

    @property
    def replicated(self) -> list[str]:
        """The kinds of linear that every rank of the stage holds whole."""
        linears = (linear for layer in self.model.layers for linear in layer.find(Linear))
        weights = (w for linear in linears for w in linear.weights() if w.name.endswith(".weight"))
        whole = (w for w in weights if len(w.shard.shape) == 2 and not w.shard.spans)
        return list(dict.fromkeys(weight.stem.split(".", 3)[-1] for weight in whole))

    def unused_tensors(self, stored: Collection[str]) -> list[str]:
        """Those of a checkpoint's tensors that no rank reads."""
        whole = build_model(self._config, Partition())
        for stacks in whole.find(ExpertStacks):
            stacks.follow_layout(stored)
        used = {weight.name for weight in whole.weights()}
        used |= {head.declared.name for head in whole.find(LMHead)}
        endings = _COMPANIONS + _MXFP4_STACKS + _INT4
        unread = (name for name in stored if name not in used and not name.endswith(endings))
        return [
            name for name in unread if not whole.ignores(name) and not whole.is_draft_tensor(name)
        ]


def _cache_specs(model: Model, stages: list[range]) -> list[list[PagedSpec]]:
    return [[spec for n in layers for spec in _specs(model.layers[n])] for layers in stages]


def _specs(module: Module) -> list[PagedSpec]:
    return [each.cache_spec for each in module.find(PagedCache)]
