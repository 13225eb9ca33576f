"""The router of an MoE block: a linear scores the experts, and each token takes the best."""

from collections.abc import Iterator

import torch
from torch import Tensor

from aserve.core.errors import StartupError
from aserve.core.sharding import Shard
from aserve.kernels.experts.reference import Choices, Routing
from aserve.layers.linear import UnpairedLinear
from aserve.layers.loader import Loader
from aserve.layers.module import Weight
from aserve.layers.partition import Partition


class ExpertRouter(UnpairedLinear):
    def __init__(
        self, name: str, hidden: int, routing: Routing, partition: Partition, *, bias: bool
    ) -> None:
        super().__init__(name, hidden, routing.count, partition, quantizable=False, bias=bias)
        self._routing = routing
        self._guide = None  # the tensor that steers the choice of experts, but not their weights
        if routing.table_rows:
            self._guide = Weight(f"{name}.tid2eid", Shard((routing.table_rows, routing.per_token)))
        elif routing.scoring != "softmax":
            self._guide = Weight(f"{name}.e_score_correction_bias", Shard((routing.count,)))

    def weights(self) -> Iterator[Weight]:
        yield from super().weights()
        if self._guide is not None:
            yield self._guide

    def load(self, loader: Loader) -> None:
        self.float32_output = self._routing.float32
        super().load(loader)
        self._correction = self._table = None
        if self._guide is None:
            return
        name, shard, _ = self._guide
        if not self._routing.table_rows:
            self._correction = loader.checkpoint.read_as(name, shard, torch.float32)
            return
        self._table = table = loader.checkpoint.read_as(name, shard, torch.int32)
        count = self._routing.count
        if table.min() < 0 or table.max() >= count:
            raise StartupError(f"The tensor {name} names experts outside the {count} that exist.")

    def choose(self, logits: Tensor, ids: Tensor | None, always: int) -> Choices:
        """Every token also takes the `always` experts that follow the routed ones."""
        if self._table is None:
            return self._kernels.route(logits, self._correction, self._routing, always)
        assert ids is not None
        return self._kernels.route_by_id(logits, ids, self._table, self._routing, always)
