"""Which part of the model each rank holds."""

from msgspec import Struct

from aserve.core.errors import StartupError
from aserve.core.model_config import ModelConfig
from aserve.core.options import Options


class Placement(Struct, frozen=True, kw_only=True):
    rank: int
    stage: int
    stages: int
    layers: range
    width: int = 1  # the ranks in each stage; they are numbered stage by stage

    @property
    def embeds(self) -> bool:
        return self.stage == 0

    @property
    def samples(self) -> bool:
        return self.stage == self.stages - 1

    @property
    def member(self) -> int:
        """This rank's index within its stage."""
        return self.rank % self.width

    @property
    def reports(self) -> bool:
        """Whether this is the one rank whose results go to the scheduler."""
        return self.samples and self.member == 0


def place(config: ModelConfig, options: Options, rank: int) -> Placement:
    counts = layers_per_stage(config, options.pp)
    stage = rank // options.tp
    first = sum(counts[:stage])
    layers = range(first, first + counts[stage])
    return Placement(rank=rank, stage=stage, stages=options.pp, layers=layers, width=options.tp)


def layers_per_stage(config: ModelConfig, stages: int) -> list[int]:
    """Balance the weights that a step reads: all of the head, next to none of the embedding."""
    if stages > config.num_hidden_layers:
        raise StartupError(
            f"pp={stages} needs a layer for each stage, and this model has "
            f"{config.num_hidden_layers}. Lower pp."
        )
    heads = config.num_attention_heads + config.num_key_value_heads
    experts = config.experts
    inner = experts.per_token * experts.inner_size if experts else config.intermediate_size
    layer_rows = 2 * heads * config.head_dim + 3 * inner
    extra = [0.0] * stages
    extra[0] += 0.01  # the embedding takes memory, so the first stage loses a tie
    extra[-1] += config.vocab_size / layer_rows / 2  # prompts skip it, and layers also attend
    counts = [1] * stages
    for _ in range(config.num_hidden_layers - stages):
        counts[min(range(stages), key=lambda stage: counts[stage] + extra[stage])] += 1
    return counts
