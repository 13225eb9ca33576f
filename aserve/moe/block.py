"""A mixture of experts: a router picks a few MLPs for each token, and their outputs are weighed."""

from collections.abc import Iterator

import torch
from torch import Tensor

from aserve.core.collective import Collective
from aserve.core.sharding import Shard
from aserve.kernels.experts.reference import Choices, Routing
from aserve.kernels.gemm.reference import GemmInput
from aserve.layers.linear import UnpairedLinear, common_form
from aserve.layers.loader import Loader
from aserve.layers.mlp import GatedMLP
from aserve.layers.module import Module, Weight
from aserve.layers.partition import Partition
from aserve.moe.dispatch import Dispatcher
from aserve.moe.share import share_experts
from aserve.moe.stacks import ExpertNames, ExpertStacks

_USUAL_NAMES = ExpertNames()


class MoEBlock(Module):
    def __init__(
        self,
        name: str,
        partition: Partition,
        routing: Routing,
        *,
        hidden: int,
        inner: int,
        shared: int = 0,  # further experts, which every token takes
        names: ExpertNames = _USUAL_NAMES,
    ) -> None:
        self._name = name
        self.routing, self.hidden, self.inner = routing, hidden, inner
        self.share = share_experts(routing.count, partition)
        # Shared experts that run as routed ones cost no launch of their own. They cannot where
        # experts are spread over ranks, or where a checkpoint may have quantized them differently.
        self.fused_shared = shared if partition.ep == 1 and not partition.quantized else 0
        router = f"{name}.{names.router}"
        self._router = UnpairedLinear(router, hidden, routing.count, partition, quantizable=False)
        self._declared_bias = None
        if routing.sigmoid:
            bias = f"{router}.e_score_correction_bias"
            self._declared_bias = Weight(bias, Shard((routing.count,)))
        self._experts = ExpertStacks(
            name,
            names.projections,
            hidden=hidden,
            inner=inner,
            own_inner=partition.intermediate(inner, copies=partition.ep),
            count=routing.count,
            own=self.share.own,
            fused_shared=self.fused_shared,
        )
        self._shared = None
        if shared > self.fused_shared:
            self._shared = GatedMLP(f"{name}.shared_experts", hidden, shared * inner, partition)
        self._active_width = (routing.per_token + shared) * inner / partition.tp

    def weights(self) -> Iterator[Weight]:
        yield from super().weights()
        if self._declared_bias is not None:
            yield self._declared_bias

    def collectives(self) -> Iterator[Collective]:
        yield from super().collectives()
        for phase in ("dispatch", "combine") if len(self.share.peers) > 1 else ():
            yield Collective("all-to-all", f"{self._name} {phase}", self.hidden)

    def active_parameters(self) -> float:
        return 3 * self.hidden * self._active_width

    def load(self, loader: Loader) -> None:
        super().load(loader)
        self._kernels = loader.kernels
        self._bias = None
        if (bias := self._declared_bias) is not None:
            self._bias = loader.checkpoint.read_as(bias.name, bias.shard, torch.float32)
        self._dispatcher = None
        if len(self.share.peers) > 1:
            self._dispatcher = Dispatcher(loader.group, self._name, self.share)
        self.takes = common_form(
            self._router.takes,
            "fp8" if self._experts.gate_up.fp8_inputs else "plain",
            (self._shared or self._router).takes,
        )

    def __call__(self, x: GemmInput) -> Tensor:
        out = self.uncompiled(x, self._router(x))
        return out if self._shared is None else out + self._shared(x)

    def uncompiled(self, x: GemmInput, logits: Tensor) -> Tensor:
        """Route, and return this rank's partial sum over the chosen experts."""
        choices = self._kernels.route(logits, self._bias, self.routing, self.fused_shared)
        if self._dispatcher is None:
            return self._run_experts(x, choices)
        assert x.plain is not None
        mega = self._kernels.arrange_mega is not None
        dispatch = self._dispatcher.through_mega if mega else self._dispatcher.by_all_to_all
        return dispatch(x.plain, choices, self._run_experts)

    def _run_experts(self, x: GemmInput, choices: Choices) -> Tensor:
        return self._kernels.mix_experts(x, choices, self._experts.gate_up, self._experts.down)
