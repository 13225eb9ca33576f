"""Add up the ranks' results, by the strategy that was asked for."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from aserve.comm.collective_check import CollectiveCheck
from aserve.comm.symmetric import SymmetricMemory
from aserve.core.errors import EngineError, StartupError
from aserve.core.options import Options
from aserve.kernels.hardware import multiprocessors
from aserve.kernels.norm.reference import Norm, Normed
from aserve.kernels.suite import Kernels

KIB = 1024
# For `auto`, by the most ranks: the largest messages in bytes for one-shot and for two-shot.
_AUTO_LIMITS = {2: (4096 * KIB, 0), 4: (1024 * KIB, 4096 * KIB), 8: (256 * KIB, 2048 * KIB)}
_MIN_LATENCY_TOKENS = 128
_SYMM_MEM_ONE_SHOT = 256 * KIB
_SYMM_MEM_GRAIN = 64  # numbers; torch's kernels move whole vectors


class ActivationSpec(NamedTuple):
    tokens: int
    width: int
    dtype: torch.dtype
    device: torch.device


def choose_routes(strategy: str, ranks: int, row_bytes: int) -> list[tuple[float, str]]:
    """Pairs of (most tokens, kernel), smallest first. Every rank must compute the same list."""
    always = float("inf")
    if strategy == "min_latency":
        return [(_MIN_LATENCY_TOKENS, "oneshot"), (always, "twoshot")]
    if strategy != "auto":
        return [(always, strategy)]
    one, two = next(limits for most, limits in _AUTO_LIMITS.items() if ranks <= most)
    routes = [(one // row_bytes, "oneshot"), (two // row_bytes, "twoshot"), (always, "nccl")]
    return [route for route in routes if route[0]]


class AllReduce:
    def __init__(
        self,
        options: Options,
        group: dist.ProcessGroup,
        largest: ActivationSpec,
        kernels: Kernels,
        check: CollectiveCheck,
    ) -> None:
        self.calls: Counter[str] = Counter()  # by the kernel that was launched or captured
        self._group, self._width = group, largest.width
        self._add_norm = kernels.add_norm
        self._check = check
        self._memory = SymmetricMemory(group, largest.device)
        self._library = "nccl" if largest.device.type == "cuda" else "gloo"
        strategy = options.allreduce
        automatic = strategy == "auto"
        obstacle = None if strategy == "nccl" else self._memory.obstacle(check, nvlink=automatic)
        if strategy == "symm_mem" and largest.dtype == torch.float16:
            obstacle = obstacle or "torch's symmetric memory does not add float16"
        if obstacle is None and strategy != "nccl":
            obstacle = self._map_memory(strategy, largest, options.stall_timeout / 2)
        if obstacle and not automatic:
            raise StartupError(f"allreduce={strategy} cannot run: {obstacle}. Use auto or nccl.")
        row_bytes = largest.width * largest.dtype.itemsize
        self._routes = choose_routes("nccl" if obstacle else strategy, group.size(), row_bytes)
        ways = [f"{way} up to {most} tokens" for most, way in self._routes[:-1]]
        ways.append(self._routes[-1][1].replace("nccl", self._library))
        self.description = ", then ".join(ways) + (f" ({obstacle})" if obstacle else "")

    def __call__(
        self, x: Tensor, residual: Tensor | None = None, norm: Norm | None = None
    ) -> Normed:
        """`add_norm` of the sum, or without a norm just the sum. It may overwrite `x`."""
        way = next(way for most, way in self._routes if len(x) <= most)
        if way == "nccl" or x.shape[1] != self._width:  # a draft model's does not fit the workspace
            self.calls[self._library] += 1
            dist.all_reduce(x, group=self._group)
        elif way == "symm_mem":
            x = self._reduce_with_torch(x)
        else:
            from aserve.kernels.all_reduce.triton import all_reduce

            self.calls[way] += 1
            return all_reduce(x, residual, norm, self._workspace, two_shot=way == "twoshot")
        return Normed(x) if norm is None else self._add_norm(x, residual, norm)

    def watch(self) -> Callable[[], None] | None:
        if self._routes[0][1] not in ("oneshot", "twoshot"):
            return None
        lanes = self._workspace.lanes.to("cpu", non_blocking=True)
        ranks = self._check

        def raise_if_timed_out() -> None:
            if absent := int(lanes.numpy()[:, 1].max()):
                raise EngineError(
                    f"Rank {ranks.rank} gave up waiting for rank "
                    f"{ranks.ranks[absent - 1]} in an all-reduce."
                )

        return raise_if_timed_out

    def close(self) -> None:
        self._memory.close()

    def _map_memory(self, strategy: str, largest: ActivationSpec, patience: float) -> str | None:
        """Make the workspace, and return why that failed if it did on any rank."""
        from aserve.kernels.all_reduce.triton import Workspace

        failure = ""
        try:
            if strategy == "symm_mem":
                size = largest.tokens * largest.width + _SYMM_MEM_GRAIN
                self._staging = self._memory.allocate((size,), largest.dtype, multicast=True)
            else:
                processors = self._fewest_processors(largest.device)
                shape = Workspace.inbox_shape(self._group.size(), processors, largest.width)
                inboxes = self._memory.allocate(shape, largest.dtype).views
                self._workspace = Workspace.create(self._group.rank(), inboxes, patience)
            torch.cuda.current_stream().synchronize()
        except StartupError:
            raise
        except RuntimeError as error:
            failure = "peer memory could not be mapped: " + str(error).partition("\n")[0]
        failures = self._check.exchange(failure, "mapping peer memory").values()
        return next(filter(None, failures), None)

    def _fewest_processors(self, device: torch.device) -> int:
        processors = multiprocessors(device)
        return min(map(int, self._check.exchange(str(processors), "sizing its GPU").values()))

    def _reduce_with_torch(self, x: Tensor) -> Tensor:
        staged = self._staging.own[: -(-x.numel() // _SYMM_MEM_GRAIN) * _SYMM_MEM_GRAIN]
        staged[: x.numel()].copy_(x.view(-1))
        if self._staging.multicast:
            kernel = "multimem_all_reduce_"
        elif staged.nbytes > _SYMM_MEM_ONE_SHOT and self._group.size() in (2, 4, 8):
            kernel = "two_shot_all_reduce_"
        else:
            kernel = "one_shot_all_reduce"
        self.calls[f"symm_mem.{kernel}"] += 1
        summed = getattr(torch.ops.symm_mem, kernel)(staged, "sum", self._group.group_name)
        return x.copy_(summed[: x.numel()].view_as(x))
