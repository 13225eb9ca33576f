"""A rank's experts of one layer, as two stacks of matrices: gates above ups, and downs."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from aserve.core.errors import StartupError
from aserve.core.sharding import Shard, shifted
from aserve.kernels.gemm.reference import Matrix
from aserve.layers.loader import Loader, join
from aserve.layers.module import Module, Weight


class ExpertNames(NamedTuple):
    """Where a family's checkpoints keep an MoE block's tensors, under the block's own name."""

    router: str = "gate"
    # Each expert's gate, up and down. Two names instead mean two tensors that stack all experts.
    projections: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")


class ExpertStacks(Module):
    def __init__(
        self,
        name: str,
        projections: tuple[str, ...],
        *,
        hidden: int,
        inner: int,
        own_inner: range,
        count: int,
        own: range,
        fused_shared: int,  # shared experts, which follow the routed ones in the stacks
    ) -> None:
        self._name, self._projections = name, projections
        self._hidden, self._inner, self._own_inner = hidden, inner, own_inner
        self._count, self._own, self._fused_shared = count, own, fused_shared

    def weights(self) -> Iterator[Weight]:
        for stack in self._declare():
            yield from stack

    def load(self, loader: Loader) -> None:
        gate_up, down = (loader.finish(self._read(loader, stack)) for stack in self._declare())
        # The first GEMM quantizes its output for the second, so both take FP8 or neither does.
        if gate_up.fp8_inputs != down.fp8_inputs:
            gate_up, down = (m._replace(fp8_inputs=False, tiles=None) for m in (gate_up, down))
        if loader.kernels.needs_tile_scales and (gate_up.tiles is None or down.tiles is None):
            raise StartupError(
                f"DeepGEMM cannot take the experts of {self._name}, which are not all in block "
                "FP8. Use moe_backend=triton."
            )
        arrange = loader.kernels.arrange_mega
        self.gate_up, self.down = arrange(gate_up, down) if arrange else (gate_up, down)

    def _read(self, loader: Loader, weights: list[Weight]) -> Matrix:
        if weights[0].shard.stack is not None:
            return loader.read_matrix(weights[0])
        experts = len(self._own) + self._fused_shared
        rows = join([loader.read_matrix(weight) for weight in weights], torch.cat)
        return rows.apply(lambda part: part.unflatten(0, (experts, -1)))

    def _declare(self) -> tuple[list[Weight], list[Weight]]:
        """The weights of each stack, in its order. There can be thousands, so none is kept."""
        name, hidden, inner, span = self._name, self._hidden, self._inner, self._own_inner
        if len(self._projections) == 2:
            first, second = (f"{name}.{each}.weight" for each in self._projections)
            both = Shard(
                (self._count, 2 * inner, hidden), 1, (span, shifted(span, inner)), self._own
            )
            down = Shard((self._count, hidden, inner), 2, (span,), self._own)
            return [Weight(first, both, True)], [Weight(second, down, True)]
        experts = [(f"{name}.experts.{index}", inner, span) for index in self._own]
        # A checkpoint stores its shared experts as one MLP that is as wide as all of them.
        experts += [
            (f"{name}.shared_experts", self._fused_shared * inner, shifted(span, index * inner))
            for index in range(self._fused_shared)
        ]
        gate_ups, downs = [], []
        for stem, width, own in experts:
            *halves, last = (f"{stem}.{each}.weight" for each in self._projections)
            gate_ups += [Weight(half, Shard((width, hidden), 0, (own,)), True) for half in halves]
            downs.append(Weight(last, Shard((hidden, width), 1, (own,)), True))
        return gate_ups, downs
