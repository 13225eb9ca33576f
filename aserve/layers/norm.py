"""RMSNorm, fused with the all-reduce and the residual add before it and the quantization after."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from aserve.core.collective import Collective
from aserve.core.sharding import Shard
from aserve.kernels.gemm.reference import GemmInput, PendingNorm
from aserve.kernels.norm.reference import InputForm, Norm, Normed
from aserve.layers.linear import Linear
from aserve.layers.loader import Loader
from aserve.layers.module import Module, Weight


class NormConfig(NamedTuple):
    eps: float
    adds_one: bool = False  # whether the norm multiplies by 1 + weight


class RMSNorm(Module):
    """The norm of an input that is whole on every rank."""

    def __init__(self, name: str, size: int, eps: float, adds_one: bool = False) -> None:
        self.eps, self._adds_one = eps, adds_one
        self._declared = Weight(f"{name}.weight", Shard((size,)))

    def weights(self) -> Iterator[Weight]:
        yield self._declared

    def load(self, loader: Loader) -> None:
        if self._adds_one:  # in float32: BF16 would round away most of a small weight
            name, shard, _ = self._declared
            self.weight = loader.checkpoint.read_as(name, shard, torch.float32).add_(1)
        else:
            self.weight = loader.checkpoint.read(self._declared)
        self._add_norm = loader.kernels.add_norm

    def normalize(self, x: Tensor, form: InputForm) -> GemmInput:
        """`form` is the one that the next GEMM takes."""
        return self.add_normalize(x, None, form)[0]

    def add_normalize(
        self, x: Tensor, residual: Tensor | None, form: InputForm
    ) -> tuple[GemmInput, Tensor]:
        """The norm of the sum, and the sum."""
        return _input_and_sum(self._add_norm(x, residual, Norm(self.weight, self.eps, form)))

    def plain(self, x: Tensor) -> Tensor:
        normed = self.normalize(x, "plain").plain
        assert normed is not None
        return normed


class OutputNorm(RMSNorm):
    """The norm after a block. It first sums the block's output over the ranks."""

    def collectives(self) -> Iterator[Collective]:
        yield Collective("all-reduce", self._declared.stem, self._declared.shard.numel)

    def load(self, loader: Loader) -> None:
        super().load(loader)
        self._group = loader.group

    def __call__(self, x: Tensor) -> Tensor:
        return self.plain(self.uncompiled(x))

    def uncompiled(self, x: Tensor) -> Tensor:
        return self._group.reduce(x, self._declared.stem)


class ResidualNorm(RMSNorm):
    """The norm before a block. It first adds the previous block's output to the residual stream."""

    starts_stage = False  # then there is no previous block on this rank, and nothing to reduce

    def collectives(self) -> Iterator[Collective]:
        if not self.starts_stage:
            yield Collective("all-reduce + norm", self._declared.stem, self._declared.shard.numel)

    def load(self, loader: Loader) -> None:
        super().load(loader)
        self._reduce_add_norm = loader.group.fused_norm(self._declared.stem)

    def __call__(
        self, x: Tensor, residual: Tensor | None, form: InputForm, reader: Linear | None = None
    ) -> tuple[GemmInput, Tensor]:
        """The block's input and the new residual. Beside a residual, `x` is a partial sum.

        If the block's first linear, `reader`, is a GEMV, both are filled only once that has run.
        """
        reduces = self._reduce_add_norm is not self._add_norm
        if reader is not None and not reduces and reader.is_gemv(x):
            total = x if residual is None else torch.empty_like(x)
            pending = PendingNorm(x, residual, Norm(self.weight, self.eps), total)
            return GemmInput(torch.empty_like(x), pending=pending), total
        if residual is None:
            return self.normalize(x, form), x
        return _input_and_sum(self._reduce_add_norm(x, residual, Norm(self.weight, self.eps, form)))


def _input_and_sum(out: Normed) -> tuple[GemmInput, Tensor]:
    return GemmInput(out.plain, out.fp8, out.scales), out.total
