"""Mamba-2. Its `in_proj` holds the norm's gate z, then x, B, C and the step dt."""

from typing import Any

from aserve.core.sharding import scaled, shifted
from aserve.layers.linear import ColumnParallelLinear, Outputs
from aserve.layers.partition import Partition
from aserve.layers.recurrent import RecurrentMixer, RecurrentShare, RecurrentSizes

# Each means that the step is not clamped. The last is how transformers writes infinity.
_NO_STEP_LIMITS = None, [0, float("inf")], [0, None], [0, {"__float__": "Infinity"}]


class Mamba2(RecurrentMixer):
    def __init__(
        self,
        name: str,
        partition: Partition,
        sizes: RecurrentSizes,
        eps: float,
        *,
        bias: bool,
        conv_bias: bool,
        step_limit: Any,
    ) -> None:
        if step_limit not in _NO_STEP_LIMITS:
            raise ValueError(f"time_step_limit={step_limit} is not supported")
        share = RecurrentShare.of(sizes, partition)
        inner, keys = sizes.heads * sizes.value, sizes.groups * sizes.key
        x, own_keys = scaled(share.heads, sizes.value), scaled(share.groups, sizes.key)
        channels = x, shifted(own_keys, inner), shifted(own_keys, inner + keys)
        steps_at = 2 * inner + 2 * keys
        spans = x, *(shifted(span, inner) for span in channels), shifted(share.heads, steps_at)
        outputs = [Outputs(f"{name}.in_proj", steps_at + sizes.heads, spans)]
        projection = ColumnParallelLinear(sizes.hidden, outputs, bias=bias)
        super().__init__(
            name, sizes, share, [projection], channels, eps,
            delta_rule=False, conv_bias=conv_bias, output_bias=bias,
        )  # fmt: skip
