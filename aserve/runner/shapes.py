"""The padded sizes of a step. Each has its own CUDA graph, and kernels compiled for it."""

from bisect import bisect_left
from typing import NamedTuple

from aserve.core.capacity import Capacity
from aserve.core.steps import StepKind, StepPlan, StepSize


class Shape(NamedTuple):
    """All that the graph of a forward pass depends on."""

    tokens: int  # with padding
    kind: StepKind
    adapted: bool = False  # whether the linears apply LoRA adapters


class Buckets:
    """The sizes to which a count is padded."""

    def __init__(self, smallest: int, largest: int, grain: int, *, padded: bool) -> None:
        self._padded = padded
        self.largest = largest
        self.sizes = []
        size = smallest
        while size < largest:
            self.sizes.append(size)
            # Sizes double up to the grain, and then grow by the grain or an eighth at most.
            size += max(min(size, grain), 1 << size.bit_length() >> 4)
        self.sizes.append(largest)

    def fit(self, count: int) -> int:
        return self.sizes[bisect_left(self.sizes, count)] if self._padded and count else count


class Shapes:
    def __init__(self, capacity: Capacity, *, padded: bool, verifies: bool) -> None:
        self.padded = padded
        self.samples = Buckets(1, min(capacity.rows, capacity.step_tokens), 8, padded=padded)
        self.tokens = Buckets(16, capacity.step_tokens, 64, padded=padded)
        self.most_verified = self.samples.fit(capacity.verify_tokens) if verifies else 0

    def of(self, plan: StepPlan) -> Shape:
        return self.fit(plan.size)

    def fit(self, size: StepSize) -> Shape:
        buckets = self.tokens if size.kind == "prefill" else self.samples
        return Shape(buckets.fit(size.tokens), size.kind)

    def common(self, sizes: list[StepSize]) -> Shape | None:
        """The least shape in which each of these steps can run, if there is one."""
        kinds = {size.kind for size in sizes}
        if "verify" in kinds and len(kinds) > 1:  # its attention takes work lists of its own
            return None
        kind = "prefill" if "prefill" in kinds else kinds.pop()
        return self.fit(StepSize(max(size.tokens for size in sizes), kind))

    def all(self) -> list[Shape]:
        sizes = self.samples.sizes
        return [
            *(Shape(size, "prefill") for size in self.tokens.sizes),
            *(Shape(size, "verify") for size in sizes if 1 < size <= self.most_verified),
            *(Shape(size, "decode") for size in sizes),
        ]
