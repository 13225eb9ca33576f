"""Which part of the model each rank holds."""

from itertools import accumulate, pairwise

from msgspec import Struct

from aserve.core.errors import StartupError
from aserve.core.model_config import ModelConfig
from aserve.core.options import Options


class Placement(Struct, frozen=True, kw_only=True):
    rank: int
    stages: int = 1
    tp: int = 1  # the ranks in each stage; they are numbered stage by stage

    @property
    def stage(self) -> int:
        return self.rank // self.tp

    @property
    def embeds(self) -> bool:
        return self.stage == 0

    @property
    def samples(self) -> bool:
        return self.stage == self.stages - 1

    @property
    def tp_rank(self) -> int:
        """This rank's index within its stage."""
        return self.rank % self.tp

    @property
    def reports(self) -> bool:
        """Whether this is the one rank whose results go to the scheduler."""
        return self.samples and self.tp_rank == 0


def place(options: Options, rank: int) -> Placement:
    return Placement(rank=rank, stages=options.pp, tp=options.tp)


def check_layout(config: ModelConfig, options: Options) -> None:
    """Refuse, before any rank is launched, more ranks than any family could divide its work by."""
    layers, heads = config.num_hidden_layers, config.num_attention_heads
    if options.ep > options.tp:
        raise StartupError("ep above tp is not supported.")
    if options.pp > layers:
        raise StartupError(
            f"pp={options.pp} needs a layer for each stage, and this model has {layers}. Lower pp."
        )
    if options.ep > max(config.experts, 1):
        raise StartupError(
            f"ep={options.ep} is too many: this model has {config.experts} experts. Use tp."
        )
    if options.tp > heads:
        raise StartupError(
            f"tp={options.tp} is too many: this model has {heads} attention heads. Any tp up to "
            f"{heads} works, with any pp up to {layers}."
        )


def split_layers(layers: int, head_cost: float, stages: int) -> list[range]:
    """Each stage's layers. `head_cost` is the LM head's weights, in units of an average layer's."""
    extra = [0.0] * stages
    extra[0] += 0.01  # the embedding takes memory, so the first stage loses a tie
    extra[-1] += head_cost / 2  # half, since prefill skips the head and layers also attend
    counts = [1] * stages
    for _ in range(layers - stages):
        counts[min(range(stages), key=lambda stage: counts[stage] + extra[stage])] += 1
    return [range(*ends) for ends in pairwise(accumulate(counts, initial=0))]
