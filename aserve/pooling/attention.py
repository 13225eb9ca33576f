"""Attention within each input of a packed batch."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from aserve.kernels.packed_attention import reference
from aserve.kernels.packed_attention.reference import Pattern
from aserve.pooling.batch import PackedBatch


class PackedAttention:
    """Made once for a step, and called by every layer that has this pattern."""

    def __init__(self, batch: PackedBatch, pattern: Pattern, bias: Tensor | None = None) -> None:
        """`bias` is [heads, positions, positions], and is added to the scores."""
        self._attend: Callable[..., Tensor]
        if batch.tiles is not None:
            from aserve.kernels.packed_attention.triton import attend_packed

            self._attend = partial(attend_packed, tiles=batch.tiles)
        else:
            self._attend = partial(reference.attend_packed, lengths=batch.lengths)
        self._pattern, self._bias = pattern, bias

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Each is [tokens, heads, head size]. The result is [tokens, heads x head size]."""
        out = self._attend(queries, keys, values, pattern=self._pattern, bias=self._bias)
        return out.flatten(1)
