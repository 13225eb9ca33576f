"""Which part of the model each rank holds, and which ranks lead."""

from itertools import accumulate, pairwise

from msgspec import Struct

from aserve.core.errors import StartupError
from aserve.core.model_config import ModelConfig
from aserve.core.options import Options


class Mesh(Struct, frozen=True, kw_only=True):
    """The ranks of one replica, numbered group by group, and within a group stage by stage."""

    dp: int = 1  # data-parallel groups that share their experts, and so step together
    pp: int = 1
    tp: int = 1
    ep: int = 1

    @classmethod
    def of(cls, options: Options) -> "Mesh":
        return cls(dp=options.dp // options.replicas, pp=options.pp, tp=options.tp, ep=options.ep)

    @property
    def ranks(self) -> int:
        return self.dp * self.pp * self.tp

    @property
    def leaders(self) -> range:
        """By group: the rank that runs its scheduler. Rank 0 also talks to the frontend."""
        return range(0, self.ranks, self.pp * self.tp)

    def stage_ranks(self, stage: int) -> list[int]:
        """The ranks of all groups that hold this stage's layers, and so divide its experts."""
        return [lead + stage * self.tp + index for lead in self.leaders for index in range(self.tp)]

    def place(self, rank: int) -> "Placement":
        return Placement(self, rank)


class Placement(Struct, frozen=True):
    """One rank's place in the mesh."""

    mesh: Mesh
    rank: int

    @property
    def group(self) -> int:
        return self.rank // (self.mesh.pp * self.mesh.tp)

    @property
    def stage(self) -> int:
        return self.rank // self.mesh.tp % self.mesh.pp

    @property
    def tp_rank(self) -> int:
        """This rank's index within its group's stage."""
        return self.rank % self.mesh.tp

    @property
    def tp_ranks(self) -> range:
        first = self.rank - self.tp_rank
        return range(first, first + self.mesh.tp)

    @property
    def embeds(self) -> bool:
        return self.stage == 0

    @property
    def samples(self) -> bool:
        return self.stage == self.mesh.pp - 1

    @property
    def reports(self) -> bool:
        """Whether this is the one rank whose results go to its group's scheduler."""
        return self.samples and self.tp_rank == 0

    @property
    def leader(self) -> int:
        return self.mesh.leaders[self.group]

    @property
    def leads(self) -> bool:
        return self.rank == self.leader

    @property
    def followers(self) -> range:
        """The ranks to which this one sends step plans."""
        return range(self.rank + 1, self.rank + self.mesh.pp * self.mesh.tp * self.leads)


def check_layout(config: ModelConfig, options: Options) -> None:
    """Refuse, before any rank is launched, more ranks than any family could divide its work by."""
    layers, heads = config.num_hidden_layers, config.num_attention_heads
    if options.pp > layers:
        raise StartupError(
            f"pp={options.pp} needs a layer for each stage, and this model has {layers}. Lower pp."
        )
    if options.ep > 1 and config.model_impl == "transformers":
        raise StartupError("A model that transformers defines takes no ep. tp slices its experts.")
    if options.ep > max(config.experts, 1):
        raise StartupError(
            f"ep={options.ep} is too many: this model has {config.experts} experts. Use tp."
        )
    if options.tp > heads:
        raise StartupError(
            f"tp={options.tp} is too many: this model has {heads} attention heads. Any tp up to "
            f"{heads} works, with any pp up to {layers}."
        )


def split_layers(layers: int, head_cost: float, stages: int, together: int = 1) -> list[range]:
    """Each stage's layers. `head_cost` is the LM head's weights, in units of an average layer's.

    The last `together` layers stay on one stage.
    """
    if stages > (most := layers - together + 1):
        raise StartupError(
            f"pp={stages} is too many: the last {together} layers share a cache, so they must be "
            f"on one stage. Any pp up to {most} works."
        )
    extra = [0.0] * stages
    extra[0] += 0.01  # the embedding takes memory, so the first stage loses a tie
    extra[-1] += head_cost / 2  # half, since prefill skips the head and layers also attend
    counts = [1] * (stages - 1) + [together]
    for _ in range(layers - sum(counts)):
        counts[min(range(stages), key=lambda stage: counts[stage] + extra[stage])] += 1
    return [range(*ends) for ends in pairwise(accumulate(counts, initial=0))]
