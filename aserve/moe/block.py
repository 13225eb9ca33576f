"""A mixture of experts: a router picks a few MLPs for each token, and their outputs are weighed."""

from collections.abc import Iterator

import torch
from torch import Tensor

from aserve.core.collective import Collective
from aserve.kernels.activation.reference import SWIGLU, Activation
from aserve.kernels.experts.reference import Choices, Routing
from aserve.kernels.gemm.reference import GemmInput
from aserve.layers.linear import Linear, ReplicatedLinear, UnpairedLinear, common_form
from aserve.layers.loader import Loader
from aserve.layers.mlp import MLP
from aserve.layers.module import Module
from aserve.layers.partition import Partition
from aserve.moe.dispatch import Dispatch
from aserve.moe.router import ExpertRouter
from aserve.moe.share import share_experts
from aserve.moe.stacks import ExpertNames, ExpertSizes, ExpertStacks

_USUAL_NAMES = ExpertNames()


class MoEBlock(Module):
    stacks_class = ExpertStacks
    dispatch: Dispatch | None = None  # under expert parallelism, the runner sets it

    def __init__(
        self,
        name: str,
        partition: Partition,
        routing: Routing,
        *,
        hidden: int,
        inner: int,
        activation: Activation = SWIGLU,
        names: ExpertNames = _USUAL_NAMES,
        shared_width: int = 0,  # of `shared_experts`, an MLP that every token takes
        shared_mlp: MLP | None = None,  # the same under another name
        shared_gate: str | None = None,  # a linear, whose sigmoid weighs that MLP
        latent: int | None = None,  # the width to which tokens are projected for routed experts
        router_bias: bool = False,
    ) -> None:
        self._name = name
        self.routing, self.activation = routing, activation
        self.hidden, self.inner = latent or hidden, inner
        self.share = share_experts(routing.count, partition)
        # Shared experts that run as routed ones cost no launch of their own. They cannot where
        # experts are spread over ranks, or where a checkpoint may have quantized them differently.
        fuses = partition.ep == 1 and not (partition.quantized or latent or shared_width % inner)
        self.fused_shared = shared_width // inner if fuses else 0
        router = f"{name}.{names.router}"
        self._router = ExpertRouter(router, hidden, routing, partition, bias=router_bias)
        self._latent: list[Linear] = []
        if latent:
            self._latent = [
                UnpairedLinear(f"{name}.fc1_latent_proj", hidden, latent, partition),
                ReplicatedLinear(f"{name}.fc2_latent_proj", latent, hidden),
            ]
        own_inner = partition.intermediate(inner, copies=self.share.senders)
        sizes = ExpertSizes(
            self.hidden, inner, own_inner, routing.count, self.share.own, self.fused_shared
        )
        self._experts = self.stacks_class(name, names, activation, sizes)
        self._shared = shared_mlp
        if shared_width and not fuses:
            self._shared = MLP(
                f"{name}.shared_experts", hidden, shared_width, partition,
                activation=activation, projections=names.projections,
            )  # fmt: skip
        self._shared_gate = None
        if shared_gate:
            self._shared_gate = ReplicatedLinear(shared_gate, hidden, 1, quantizable=False)
        self._active_width = (routing.per_token + self.fused_shared) * inner / partition.tp

    def collectives(self) -> Iterator[Collective]:
        yield from super().collectives()
        for phase in ("dispatch", "combine") if len(self.share.spread) > 1 else ():
            yield Collective("all-to-all", f"{self._name} {phase}", self.hidden)

    @property
    def routed_parameters(self) -> float:
        """Those of `active_parameters` that differ from token to token."""
        share = self.routing.per_token / (self.routing.per_token + self.fused_shared)
        return (2 + self.activation.gated) * self.hidden * self._active_width * share

    def active_parameters(self) -> float:
        routed = (2 + self.activation.gated) * self.hidden * self._active_width
        return routed + (self._shared.active_parameters() if self._shared else 0)

    def load(self, loader: Loader) -> None:
        super().load(loader)
        self._kernels = loader.kernels
        self.takes = common_form(
            self._router.takes,
            "fp8" if self._experts.gate_up.fp8_inputs else "plain",
            *(each.takes for each in (self._shared, *self._latent[:1]) if each),
        )

    @property
    def first_linear(self) -> Linear | None:
        return self._router if self.takes == "plain" else None

    def __call__(
        self, x: GemmInput, router_input: GemmInput | None = None, ids: Tensor | None = None
    ) -> Tensor:
        logits = self._router(x if router_input is None else router_input)
        if x.pending is not None:  # the router has run the norm
            x = GemmInput(x.plain)
        # First, because its weights are known early: they are fetched while small kernels run.
        shared = None if self._shared is None else self._shared(x)
        if self._latent:
            narrow, widen = self._latent
            out = widen(GemmInput(self.uncompiled(GemmInput(narrow(x)), logits, ids)))
        else:
            out = self.uncompiled(x, logits, ids)
        if shared is None:
            return out
        if self._shared_gate is None:
            return out + shared
        return out + self._kernels.sigmoid_gate(shared, self._shared_gate(x))

    def uncompiled(self, x: GemmInput, logits: Tensor, ids: Tensor | None) -> Tensor:
        """Route, and return this rank's partial sum over the chosen experts."""
        choices = self._choose(logits, ids)
        if self.dispatch is not None:
            assert x.plain is not None
            return self.dispatch(self._name, x.plain, choices, self._run_experts)
        few, stacks = self._kernels.few_tokens, (self._experts.gate_up, self._experts.down)
        if few is not None and few.fits_experts(x.rows, choices, *stacks):
            return few.mix_experts(x.rows, choices, *stacks, self.activation, self.fused_shared)
        return self._run_experts(x, choices)

    def serve_peers(self) -> None:
        """Run this rank's experts for other data-parallel groups, while its own has no tokens."""
        assert self.dispatch is not None
        down = self._experts.down
        x = down.values.new_zeros(1, self.hidden, dtype=down.dtype)
        shares = x.new_zeros(1, self.routing.per_token, dtype=torch.float32)
        nothing = Choices(torch.full_like(shares, -1, dtype=torch.int32), shares)
        self.dispatch(self._name, x, nothing, self._run_experts)

    def _choose(self, logits: Tensor, ids: Tensor | None) -> Choices:
        return self._router.choose(logits, ids, self.fused_shared)

    def _run_experts(self, x: GemmInput, choices: Choices) -> Tensor:
        stacks = self._experts.gate_up, self._experts.down
        return self._kernels.mix_experts(x, choices, *stacks, self.activation)
