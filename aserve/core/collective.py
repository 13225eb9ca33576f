"""A collective operation as a model declares it, and as ranks announce it to each other."""

from typing import Literal, NamedTuple


class Collective(NamedTuple):
    operation: Literal["all-reduce", "all-reduce + norm", "all-gather", "all-to-all"]
    site: str  # the name of the module that issues it
    width: int  # of each token's result

    @property
    def among_experts(self) -> bool:
        """Whether it is among the expert-parallel ranks. Others are among tensor-parallel ones."""
        return self.operation == "all-to-all"

    def __str__(self) -> str:
        return f"{self.operation} of {self.width} at {self.site}"
