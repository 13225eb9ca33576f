"""Dispatch through the memory of one host's GPUs, which is used only if it passes a check."""

from collections.abc import Callable

import torch
from torch import Tensor

from aserve.comm.expert_group import ExpertParallelGroup
from aserve.core.errors import EngineError, StartupError
from aserve.kernels.dispatch import triton as kernels
from aserve.kernels.experts.reference import Choices, Routing
from aserve.kernels.gemm.reference import GemmInput
from aserve.moe.dispatch import Dispatch, Experts, FixedAllToAll, random_trial
from aserve.moe.share import ExpertShare

_CHECKED_ROWS = (64, 1, 17)  # in turn, so that what one exchange leaves behind would spoil the next
_TOLERANCE = 2**-6  # relative; the two may round a sum differently


class PeerDispatch(Dispatch):
    description = "peer memory: a token goes only to the ranks of its experts"
    equal_slices = True

    def __init__(
        self, group: ExpertParallelGroup, share: ExpertShare, space: kernels.Workspace
    ) -> None:
        super().__init__(group, share)
        self._space = space

    def exchange(self, rows: Tensor, choices: Choices, experts: Experts) -> Tensor:
        space = self._space
        theirs, their_choices = kernels.send_tokens(rows.contiguous(), choices, space)
        kernels.barrier(space)
        kernels.return_sums(experts(GemmInput(theirs), their_choices), space)
        kernels.barrier(space)
        return kernels.add_sums(choices.experts, space)

    def watch(self) -> Callable[[], None]:
        fault = self._space.fault.to("cpu", non_blocking=True)
        ranks, own = self._group.ranks, self._share.ep_rank

        def raise_if_timed_out() -> None:
            if absent := int(fault):
                raise EngineError(
                    f"Rank {ranks[own]} gave up waiting for rank {ranks[absent - 1]} in an "
                    "expert dispatch."
                )

        return raise_if_timed_out


def open_peer_dispatch(
    group: ExpertParallelGroup,
    share: ExpertShare,
    routing: Routing,
    largest: Tensor,
    patience: float,
) -> PeerDispatch | str:
    """The dispatch, or why it cannot be used. Every rank must call it, and gets the same answer.

    `largest` has the shape and type of the most rows that one rank sends.
    """
    if obstacle := group.memory_obstacle():
        return obstacle
    failure = None
    try:
        space = kernels.Workspace.create(
            group.shared, share.ep_rank, len(share.spread), largest, routing, patience
        )
    except StartupError:
        raise
    except RuntimeError as error:
        failure = "peer memory could not be mapped: " + str(error).partition("\n")[0]
    if failure := group.first_objection(failure, "mapping peer memory"):
        return failure
    dispatch, reference = PeerDispatch(group, share, space), FixedAllToAll(group, share)
    agreements = []
    for rows in _CHECKED_ROWS:
        trial = random_trial(largest[:rows], routing, share, group.device)
        wanted, found = (each.exchange(*trial) for each in (reference, dispatch))
        agreements.append(torch.allclose(found, wanted, rtol=_TOLERANCE, atol=0))
    if not all(agreements) or space.fault.item():
        failure = "peer memory failed its start-up check against the all-to-all"
    return group.first_objection(failure, "checking peer memory") or dispatch
