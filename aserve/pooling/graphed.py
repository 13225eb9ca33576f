"""A backbone in CUDA graphs: one for each padded number of tokens, captured at its first use.

Run eagerly, a step takes the host longer than the GPU, and cuBLAS plans anew for every new size.
"""

from copy import copy
from functools import partial

import torch
from torch import Tensor

from aserve.core.capacity import Capacity
from aserve.kernels.packed_attention.triton import TILE
from aserve.pooling.base import Backbone
from aserve.pooling.batch import PackedBatch
from aserve.runner.deferred_graphs import DeferredGraphs
from aserve.runner.shapes import Buckets


class GraphedBackbone:
    """Padding is what earlier steps left in the buffers. No attention tile covers it."""

    def __init__(self, backbone: Backbone, capacity: Capacity, device: torch.device) -> None:
        self._backbone, self._rows = backbone, capacity.rows
        longest = capacity.max_model_len
        largest = min(max(capacity.step_tokens, longest), capacity.rows * longest)
        self._sizes = Buckets(16, largest, 64, padded=True)
        self._by_token = torch.zeros(3, largest, dtype=torch.int64, device=device)
        self._tiles = torch.zeros(self._most_tiles(largest), 3, dtype=torch.int32, device=device)
        self._states: Tensor | None = None
        self._graphs = DeferredGraphs()

    def __call__(self, batch: PackedBatch) -> Tensor:
        assert batch.tiles is not None
        if self._states is None:  # this run also compiles the kernels
            states = self._backbone(batch)
            self._states = states.new_empty(self._sizes.largest, states.shape[1])
            del states
            torch.cuda.empty_cache()  # the graphs' pool cannot use what it has cached
            for size in reversed(self._sizes.sizes):
                self._graphs.capture(size, partial(self._run, copy(batch), self._states[:size]))
        count = len(batch.ids)
        self._by_token[:, :count] = torch.stack([batch.ids, batch.positions, batch.types])
        self._tiles.zero_()[: len(batch.tiles)] = batch.tiles
        self._graphs.replay(self._sizes.fit(count))
        return self._states[:count]

    def _run(self, padded: PackedBatch, out: Tensor) -> None:
        padded.ids, padded.positions, padded.types = self._by_token[:, : len(out)]
        padded.tiles = self._tiles[: self._most_tiles(len(out))]
        out.copy_(self._backbone(padded))

    def _most_tiles(self, tokens: int) -> int:
        return tokens // TILE + min(tokens, self._rows)
