"""A feed-forward block in which each token takes a few experts."""

import torch
from torch import Tensor

from aserve.core.expert_config import ExpertConfig
from aserve.core.rank_plan import ExpertShare
from aserve.kernels.experts.reference import Choices
from aserve.kernels.gemm.reference import GemmInput
from aserve.layers.linear import UnpairedLinear
from aserve.layers.mlp import GatedMLP
from aserve.layers.parts import Parts
from aserve.moe.dispatch import Dispatcher
from aserve.moe.stacks import read_stacks


class ExpertBlock:
    def __init__(self, parts: Parts, name: str, rule: ExpertConfig, share: ExpertShare) -> None:
        self._rule, self._share, self._kernels = rule, share, parts.kernels
        self._router = UnpairedLinear(parts, f"{name}.{rule.router}", wide=True)
        self._bias = None
        if rule.sigmoid:
            bias = f"{name}.{rule.router}.e_score_correction_bias"
            self._bias = parts.weights.read_part(bias, parts.weights.cuts[bias], torch.float32)
        self._stacks = read_stacks(parts, name, rule, share)
        self._dispatcher = Dispatcher(parts.group, name, share) if len(share.peers) > 1 else None
        self.takes = {"plain", "fp8"} if self._stacks[0].fp8_inputs else {"plain"}
        self._shared = None
        if rule.shared > share.folded:
            self._shared = GatedMLP(parts, f"{name}.shared_experts")
            self.takes |= self._shared.takes

    def __call__(self, x: GemmInput) -> Tensor:
        out = self.mix(x, self._router(x))
        return out if self._shared is None else out + self._shared(x)

    def mix(self, x: GemmInput, logits: Tensor) -> Tensor:
        """This rank's term of the routed experts' sum. torch.compile must leave it alone."""
        choices = self._kernels.route(logits, self._bias, self._rule, self._share.folded)
        if self._dispatcher is None:
            return self._run_experts(x, choices)
        assert x.plain is not None
        mega = self._kernels.arrange_mega is not None
        spread = self._dispatcher.through_mega if mega else self._dispatcher.by_all_to_all
        return spread(x.plain, choices, self._run_experts)

    def _run_experts(self, x: GemmInput, choices: Choices) -> Tensor:
        return self._kernels.mix_experts(x, choices, *self._stacks)
