"""What Mamba-2 and Gated DeltaNet share: project, convolve, recur, normalize and project back."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from aserve.core.cache_layout import StateSpec
from aserve.core.sharding import Shard, scaled, split_heads
from aserve.kernels.batch import Batch, StateCache
from aserve.kernels.convolution.reference import Convolution
from aserve.kernels.gated_norm.reference import GatedNorm
from aserve.kernels.gemm.reference import GemmInput
from aserve.kernels.recurrence.reference import Recurrence
from aserve.layers.linear import ColumnParallelLinear, RowParallelLinear, common_form
from aserve.layers.loader import Loader
from aserve.layers.module import Module, Weight
from aserve.layers.partition import Partition


class RecurrentSizes(NamedTuple):
    hidden: int
    heads: int
    value: int  # the size of a head's values
    groups: int  # of heads that share keys and queries
    key: int
    taps: int  # of the convolution


class RecurrentShare(NamedTuple):
    """A rank computes whole groups. Ranks that outnumber them hold copies, and split the output."""

    groups: range
    heads: range
    projected: range  # the heads whose part of the output projection it has

    @staticmethod
    def of(sizes: RecurrentSizes, partition: Partition) -> "RecurrentShare":
        heads, groups = sizes.heads, sizes.groups
        if heads % groups:
            raise ValueError(f"{groups} groups do not divide {heads} recurrent heads")
        partition.outputs(heads)  # refuses more ranks than heads
        projected, own = split_heads(heads, groups, partition.tp)[partition.rank]
        return RecurrentShare(own, scaled(own, heads // groups), projected)


class RecurrentMixer(Module):
    def __init__(
        self,
        name: str,
        sizes: RecurrentSizes,
        share: RecurrentShare,
        projections: list[ColumnParallelLinear],
        channels: tuple[range, ...],
        eps: float,
        *,
        delta_rule: bool,
        conv_bias: bool = False,
        output_bias: bool = False,
    ) -> None:
        """Together, `projections` give the norm's gate, values, keys, queries and the gates.

        `channels` are this rank's values, keys and queries among those of the stored convolution.
        """
        heads, value, width = len(share.heads), sizes.value, sizes.heads * sizes.value
        gates = heads * (1 + delta_rule)
        self.state_spec = StateSpec(
            (heads, value, sizes.key), sum(map(len, channels)), sizes.taps, gates
        )
        self._groups, self._eps, self._delta_rule = len(share.groups), eps, delta_rule
        self._projections = projections
        stored = width + 2 * sizes.groups * sizes.key
        by_head, by_value = (share.heads,), (scaled(share.heads, value),)
        shards = {
            "conv1d.weight": Shard((stored, 1, sizes.taps), 0, channels),
            "A_log": Shard((sizes.heads,), 0, by_head),
            "dt_bias": Shard((sizes.heads,), 0, by_head),
            "norm.weight": Shard((value,)) if delta_rule else Shard((width,), 0, by_value),
        }
        if conv_bias:
            shards["conv1d.bias"] = Shard((stored,), 0, channels)
        if not delta_rule:
            shards["D"] = shards["A_log"]
        self._declared = {key: Weight(f"{name}.{key}", shard) for key, shard in shards.items()}
        projected = scaled(share.projected, value)
        self._output = RowParallelLinear(
            f"{name}.out_proj", width, projected, sizes.hidden, bias=output_bias
        )
        first = projected.start - share.heads.start * value
        self._projected = slice(first, first + len(projected))

    def weights(self) -> Iterator[Weight]:
        yield from super().weights()
        yield from self._declared.values()

    def load(self, loader: Loader) -> None:
        super().load(loader)
        self.takes = common_form(*(projection.takes for projection in self._projections))
        self._kernels = loader.kernels
        read = {
            key: loader.checkpoint.read_as(weight.name, weight.shard, torch.float32)
            for key, weight in self._declared.items()
        }
        taps = read["conv1d.weight"].squeeze(1).T.contiguous()
        self._convolution = Convolution(taps, read.get("conv1d.bias"), self._delta_rule)
        self._rule = Recurrence(self._groups, read["A_log"].exp(), read["dt_bias"], read.get("D"))
        gain, heads = read["norm.weight"], self.state_spec.state[0]
        gain = gain.repeat(heads, 1) if self._delta_rule else gain.view(self._groups, -1)
        self._norm = GatedNorm(gain, self._eps, gates_first=not self._delta_rule)

    def attach(self, cache: StateCache) -> None:
        self._cache = cache

    def __call__(self, x: GemmInput, batch: Batch) -> Tensor:
        outputs = [projection(x) for projection in self._projections]
        normed = self.uncompiled(outputs[0], outputs[-1], batch)
        return self._output(GemmInput(normed[:, self._projected].contiguous()))

    def uncompiled(self, projected: Tensor, gates: Tensor, batch: Batch) -> Tensor:
        kernels, spec, cache, metadata = self._kernels, self.state_spec, self._cache, batch.state
        assert metadata is not None
        values = self._norm.weight.numel()
        channels, gates = projected[:, values : values + spec.channels], gates[:, -spec.gates :]
        mixed = kernels.convolve(channels, gates, self._convolution, cache, metadata)
        out = kernels.recur(mixed, self._rule, cache, metadata)
        return kernels.gated_norm(out, projected[:, :values], self._norm)
