"""The ranks of one stage of one data-parallel group, where there are several."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from aserve.comm.all_reduce import ActivationSpec, AllReduce
from aserve.comm.collective_check import CollectiveCheck
from aserve.comm.tensor_group import FusedNorm, TensorGroup
from aserve.core.collective import Collective
from aserve.core.options import Options
from aserve.core.placement import Placement
from aserve.core.sharding import split_aligned
from aserve.kernels.norm.reference import Norm, Normed
from aserve.kernels.suite import Kernels

Function = TypeVar("Function", bound=Callable[..., Any])
# torch 2.13 renamed it, and warns about the old name.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


class TensorParallelGroup(TensorGroup):
    def __init__(
        self,
        kernels: Kernels,
        group: dist.ProcessGroup,
        placement: Placement,
        planned: list[Collective],
        options: Options,
        largest: ActivationSpec,
    ) -> None:
        super().__init__(kernels)
        self._group, self._compiled = group, options.compile
        # Half the time, so that this names the culprit before the frontend sees a mere stall.
        patience = options.stall_timeout / 2
        store, own = group.get_group_store(), [each for each in planned if not each.among_experts]
        self._check = CollectiveCheck(store, placement.rank, placement.tp_ranks, own, patience)
        self._all_reduce = AllReduce(options, group, largest, kernels, self._check)
        self.path["allreduce"] = self._all_reduce.description

    def reduce(self, x: Tensor, site: str) -> Tensor:
        self._check.announce(Collective("all-reduce", site, x.shape[1]))
        return self._all_reduce(x).total

    def fused_norm(self, site: str) -> FusedNorm:
        def reduce_add_norm(x: Tensor, residual: Tensor, norm: Norm) -> Normed:
            self._check.announce(Collective("all-reduce + norm", site, x.shape[1]))
            return self._all_reduce(x, residual, norm)

        return self._uncompiled(reduce_add_norm)

    def gatherer(self, site: str, width: int) -> Callable[[Tensor], Tensor]:
        widths = [len(span) for span in split_aligned(width, self._group.size())]

        def gather(x: Tensor) -> Tensor:
            self._check.announce(Collective("all-gather", site, width))
            padded = F.pad(x, (0, max(widths) - x.shape[1]))  # the libraries want equal parts
            parts = x.new_empty(len(widths), *padded.shape)
            _all_gather(parts.flatten(0, 1), padded, self._group)
            return torch.cat([part[:, :n] for part, n in zip(parts, widths, strict=True)], dim=1)

        return self._uncompiled(gather)

    def broadcast(self, x: Tensor) -> None:
        dist.broadcast(x, self._check.ranks[0], self._group)

    def checked(self) -> AbstractContextManager[None]:
        return self._check.whole_step()

    def watch(self) -> Callable[[], None] | None:
        return self._all_reduce.watch()

    def close(self) -> None:
        self._all_reduce.close()

    def _uncompiled(self, function: Function) -> Function:
        """Marking a function imports Dynamo, which adds seconds to a start or a recovery."""
        return cast(Function, torch.compiler.disable(function)) if self._compiled else function
