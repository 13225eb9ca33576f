"""A step's inputs on the device, end to end with no padding."""

import numpy as np
import torch
from torch import Tensor

from aserve.core.pooling import InputSpan
from aserve.runner.device import upload


class PackedBatch:
    # By token. A backbone reads only these and the attention's work, so it can run in a graph.
    ids: Tensor
    positions: Tensor
    types: Tensor
    tiles: Tensor | None = None  # of queries, on a GPU
    # For pooling.
    pooled: Tensor  # by token: 1, unless pooling leaves it out
    # By input: the indices of these tokens.
    firsts: Tensor
    first_pooled: Tensor
    lasts: Tensor

    def __init__(self, tokens: list[int], spans: list[InputSpan], device: torch.device) -> None:
        self.lengths = lengths = np.array([span.length for span in spans])
        starts = lengths.cumsum() - lengths
        first_types = np.array([span.first_type for span in spans])
        unpooled = np.array([span.unpooled for span in spans])
        owners = np.repeat(np.arange(len(spans)), lengths)
        positions = np.arange(len(tokens)) - starts[owners]
        types, pooled = positions >= first_types[owners], positions >= unpooled[owners]
        ids = np.fromiter(tokens, np.int64, len(tokens))
        by_token = upload(np.stack([ids, positions, types, pooled]), device)
        self.ids, self.positions, self.types, self.pooled = by_token
        by_input = upload(np.stack([starts, starts + unpooled, starts + lengths - 1]), device)
        self.firsts, self.first_pooled, self.lasts = by_input
        if device.type == "cuda":
            from aserve.kernels.packed_attention.triton import query_tiles

            self.tiles = upload(query_tiles(lengths), device)
