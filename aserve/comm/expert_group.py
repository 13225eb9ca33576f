"""What MoE blocks ask of the ranks that hold the same layers, in all groups that share experts."""

from contextlib import AbstractContextManager, nullcontext

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import PrefixStore  # type: ignore[attr-defined]

from aserve.comm.collective_check import CollectiveCheck
from aserve.comm.symmetric import SymmetricMemory
from aserve.core.collective import Collective
from aserve.core.placement import Placement


class ExpertGroup:
    """The group of one."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def first_objection(self, said: str | None, topic: str) -> str | None:
        """The objection of the lowest rank that has one, so that all ranks decide alike."""
        return said

    def memory_obstacle(self) -> str | None:
        """Why `shared` cannot work, if so."""
        return None

    def shared(self, shape: tuple[int, ...], dtype: torch.dtype, fill: int = 0) -> list[Tensor]:
        """Each rank's part of a buffer that all can address. No view of one may outlive `close`."""
        return [torch.full(shape, fill, dtype=dtype, device=self.device)]

    def checked(self) -> AbstractContextManager[None]:
        """Within this, one whole step runs, and its exchanges are held to the plan."""
        return nullcontext()

    def close(self) -> None:
        pass


class ExpertParallelGroup(ExpertGroup):
    """Each `ep` consecutive ranks of it are *peers*: they hold all the experts between them."""

    def __init__(
        self,
        device: torch.device,
        group: dist.ProcessGroup,
        placement: Placement,
        planned: list[Collective],
        patience: float,
    ) -> None:
        super().__init__(device)
        self.ranks = ranks = placement.mesh.stage_ranks(placement.stage)
        self.sent_bytes = 0  # by `exchange`, a rank's own part included
        self._group = group
        ep = placement.mesh.ep
        self._before = ranks.index(placement.rank) // ep * ep
        self._after = len(ranks) - self._before - ep
        store = PrefixStore("experts", group.get_group_store())
        own = [each for each in planned if each.among_experts]
        self._check = CollectiveCheck(store, placement.rank, ranks, own, patience)
        self._memory = SymmetricMemory(group, device)

    def announce(self, collective: Collective) -> None:
        """Call this before an `exchange`, or a kernel that talks to the others by itself."""
        self._check.announce(collective)

    def exchange(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Send each peer in turn so many of `rows`, and return so many from each."""
        self.sent_bytes += rows.nbytes
        out = rows.new_empty(sum(received), *rows.shape[1:])
        before, after = [0] * self._before, [0] * self._after  # the ranks that are no peers
        dist.all_to_all_single(
            out, rows, before + received + after, before + sent + after, self._group
        )
        return out

    def exchange_evenly(self, parts: Tensor) -> Tensor:
        """Send one of `parts` to each peer, and return one from each."""
        ones = [1] * len(parts)
        return self.exchange(parts, ones, ones)

    def first_objection(self, said: str | None, topic: str) -> str | None:
        return next(filter(None, self._check.exchange(said or "", topic).values()), None)

    def memory_obstacle(self) -> str | None:
        return self._memory.obstacle(self._check)

    def shared(self, shape: tuple[int, ...], dtype: torch.dtype, fill: int = 0) -> list[Tensor]:
        buffer = self._memory.allocate(shape, dtype)
        buffer.own.fill_(fill)
        torch.cuda.current_stream().synchronize()
        self._check.exchange("", "clearing a shared buffer")
        return buffer.views

    def checked(self) -> AbstractContextManager[None]:
        return self._check.whole_step()

    def close(self) -> None:
        self._memory.close()
