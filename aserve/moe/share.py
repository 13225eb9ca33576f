"""Which experts a rank holds."""

from typing import NamedTuple

from aserve.core.errors import StartupError
from aserve.core.sharding import shifted, split_evenly
from aserve.layers.partition import Partition


class ExpertShare(NamedTuple):
    peers: range  # the expert-parallel group: the stage's ranks that hold the other experts
    ep_rank: int  # this rank's index among them
    spread: list[range]  # the experts of each

    @property
    def own(self) -> range:
        return self.spread[self.ep_rank]


def share_experts(count: int, partition: Partition) -> ExpertShare:
    ep, rank = partition.ep, partition.rank
    if ep > count:
        raise StartupError(f"ep={ep} is too many: this model has {count} experts. Use tp.")
    return ExpertShare(shifted(range(ep), rank // ep * ep), rank % ep, split_evenly(count, ep))
