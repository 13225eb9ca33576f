"""Hyper-connections (mHC): several streams in place of one residual."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from aserve.core.collective import Collective
from aserve.core.sharding import Shard
from aserve.kernels.gemm.reference import GemmInput
from aserve.kernels.hyper_connection.reference import Mixing, Streams
from aserve.kernels.norm.reference import InputForm, Norm, Normed
from aserve.layers.loader import Loader
from aserve.layers.module import Module
from aserve.layers.norm import RMSNorm
from aserve.layers.small_tensor import SmallTensor


class StreamSettings(NamedTuple):
    hidden: int
    streams: int
    iterations: int
    floor: float
    eps: float


class Collapse(Module):
    """A gated sum of the streams, and its norm. The model's `last` gives nothing to expand by."""

    def __init__(self, name: str, norm: str, settings: StreamSettings, *, last: bool) -> None:
        hidden, count, *_, eps = self._settings = settings
        outputs = count if last else count * (count + 2)
        shapes = {"fn": (outputs, count * hidden), "base": (outputs,), "scale": (1 if last else 3,)}
        self._tensors = [SmallTensor(f"{name}_{x}", Shard(shape)) for x, shape in shapes.items()]
        self._norm = RMSNorm(norm, hidden, eps)

    def load(self, loader: Loader) -> None:
        super().load(loader)
        self._kernels = loader.kernels
        weight, bias, scales = (tensor.values for tensor in self._tensors)
        self._mixing = Mixing(weight, bias, scales, *self._settings[2:])

    def __call__(self, streams: Streams, form: InputForm) -> tuple[Normed, Streams]:
        return self.uncompiled(streams, form)

    def uncompiled(self, streams: Streams, form: InputForm) -> tuple[Normed, Streams]:
        norm = Norm(self._norm.weight, self._norm.eps, form)
        return self._kernels.collapse_streams(streams, self._mixing, norm)

    def plain(self, streams: Tensor) -> Tensor:
        normed = self(Streams(streams), "plain")[0].plain
        assert normed is not None
        return normed


class HyperConnected(Module):
    """Collapse the streams into a block's input, run it, and leave its output beside them."""

    def __init__(self, name: str, norm: str, settings: StreamSettings, block: Any) -> None:
        self._site = Collective("all-reduce", name, settings.hidden)
        self._collapse = Collapse(name, norm, settings, last=False)
        self._block = block

    def collectives(self) -> Iterator[Collective]:
        yield from super().collectives()
        yield self._site

    def load(self, loader: Loader) -> None:
        super().load(loader)
        self._group = loader.group

    def __call__(self, streams: Streams, **arguments: Any) -> Streams:
        normed, (values, weights, _) = self._collapse(streams, self._block.takes)
        output = self.uncompiled(self._block(GemmInput(*normed[1:]), **arguments))
        return Streams(values, weights, output)

    def uncompiled(self, partial_sum: Tensor) -> Tensor:
        return self._group.reduce(partial_sum, self._site.site)
