"""Which share of each dimension a rank takes among the tensor-parallel ranks of its stage."""

from dataclasses import dataclass

from aserve.core.errors import StartupError
from aserve.core.sharding import split_aligned


@dataclass(frozen=True, slots=True, kw_only=True)
class Partition:
    rank: int = 0  # within the stage
    group: int = 0  # the data-parallel group, among those that share their experts
    tp: int = 1
    ep: int = 1
    shard_unpaired: bool = False  # the option `shard_all_unprocessed`
    quantized: bool = False  # whether the checkpoint is
    fp8_cache: bool = False
    input_block: int = 1  # inputs that share a scale, and so must stay on one rank

    def outputs(self, size: int) -> range:
        """This rank's share of a linear's outputs, or of the vocabulary."""
        if self.tp > size:
            raise StartupError(
                f"tp={self.tp} is too many: this model has {size} rows in one of its tensors. "
                f"Any tp up to {size} works."
            )
        return split_aligned(size, self.tp)[self.rank]

    def intermediate(self, size: int, *, copies: int = 1) -> range:
        """This rank's share of an MLP's width, of which `copies` neighbours take the same."""
        unit = "rows" if self.input_block == 1 else "quantized blocks"
        count, ways = -(-size // self.input_block), self.tp // copies
        if ways > count:
            raise StartupError(
                f"tp={self.tp} is too many: it would cut a feed-forward block of {count} {unit} "
                f"{ways} ways. Use a lower tp with more pp or, for experts, more ep."
            )
        return split_aligned(size, ways, self.input_block)[self.rank // copies]
