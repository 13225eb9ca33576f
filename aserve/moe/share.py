"""Which experts a rank holds, and which of its group's tokens it dispatches."""

from typing import NamedTuple

from aserve.core.errors import StartupError
from aserve.core.sharding import split_evenly
from aserve.layers.partition import Partition


class ExpertShare(NamedTuple):
    ep_rank: int  # this rank's index among its peers, which hold the other experts
    spread: list[range]  # the experts of each of them
    senders: int  # the peers within one data-parallel group, which divide its tokens

    @property
    def own(self) -> range:
        return self.spread[self.ep_rank]

    def slice_length(self, tokens: int) -> int:
        """The most of a group's tokens that one rank dispatches."""
        return -(-tokens // self.senders)


def share_experts(count: int, partition: Partition) -> ExpertShare:
    ep, tp = partition.ep, partition.tp
    if ep > count:
        raise StartupError(f"ep={ep} is too many: this model has {count} experts. Use tp.")
    ep_rank = (partition.group * tp + partition.rank) % ep
    return ExpertShare(ep_rank, split_evenly(count, ep), min(ep, tp))
