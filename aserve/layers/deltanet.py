"""Gated DeltaNet. Checkpoints call the norm's gate z, the decay's gate a, and beta's b."""

from aserve.core.sharding import scaled, shifted
from aserve.layers.linear import ColumnParallelLinear, Outputs
from aserve.layers.partition import Partition
from aserve.layers.recurrent import RecurrentMixer, RecurrentShare, RecurrentSizes


class GatedDeltaNet(RecurrentMixer):
    def __init__(
        self, name: str, partition: Partition, sizes: RecurrentSizes, eps: float, *, by_group: bool
    ) -> None:
        """Qwen3-Next stores its input projections `by_group`, and Qwen3.5 each on its own."""
        share = RecurrentShare.of(sizes, partition)
        keys = sizes.groups * sizes.key
        values, queries = scaled(share.heads, sizes.value), scaled(share.groups, sizes.key)
        channels = shifted(values, 2 * keys), shifted(queries, keys), queries  # stored as q, k, v
        if by_group:
            wide, gates = _grouped_outputs(name, sizes, share.groups)
        else:
            inner = sizes.heads * sizes.value
            wide = [
                Outputs(f"{name}.in_proj_z", inner, (values,)),
                Outputs(f"{name}.in_proj_qkv", inner + 2 * keys, channels),
            ]
            gates = [Outputs(f"{name}.in_proj_{x}", sizes.heads, (share.heads,)) for x in "ab"]
        # Quantized checkpoints leave the gates unquantized, so they cannot share the large GEMM.
        parts = [wide, gates] if partition.quantized else [wide + gates]
        projections = [ColumnParallelLinear(sizes.hidden, part) for part in parts]
        super().__init__(name, sizes, share, projections, channels, eps, delta_rule=True)


def _grouped_outputs(
    name: str, sizes: RecurrentSizes, groups: range
) -> tuple[list[Outputs], list[Outputs]]:
    """One tensor has each group's q, k, v and z side by side, and another its b and a."""
    heads, key = sizes.heads // sizes.groups, sizes.key
    values = heads * sizes.value

    def outputs(tensor: str, widths: list[int]) -> list[Outputs]:
        """The parts in reverse order, each for all of this rank's groups."""
        stride, spans = sum(widths), []
        for index, width in reversed([*enumerate(widths)]):
            spans += [shifted(range(width), g * stride + sum(widths[:index])) for g in groups]
        return [Outputs(f"{name}.{tensor}", sizes.groups * stride, tuple(spans))]

    return outputs("in_proj_qkvz", [key, key, values, values]), outputs("in_proj_ba", [heads] * 2)
