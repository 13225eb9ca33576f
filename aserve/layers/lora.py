"""A linear in a step that has LoRA adapters."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from aserve.kernels.activation.reference import Activation
from aserve.kernels.gemm.reference import GemmInput
from aserve.kernels.lora.reference import LoraStacks, LoraWork
from aserve.kernels.suite import Kernels


class Lora(NamedTuple):
    """Under tensor parallelism it needs no collective of its own.

    A linear that divides its outputs divides B. One that divides its inputs divides A, which makes
    the adapter's term a partial sum like the GEMM's.
    """

    kernels: Kernels
    stacks: LoraStacks
    work: LoraWork

    def around(
        self, gemm: Callable[[GemmInput], Tensor], x: GemmInput, activation: Activation | None
    ) -> Tensor:
        shrunk = self.kernels.lora_shrink(x, self.stacks, self.work)
        if len(shrunk) != len(self.work.order):
            raise NotImplementedError("An adapted linear must take one row for each token.")
        return self.kernels.lora_expand(gemm(x), shrunk, self.stacks, self.work, activation)
