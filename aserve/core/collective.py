"""A collective operation as a model declares it, and as ranks announce it to each other."""

from typing import Literal, NamedTuple


class Collective(NamedTuple):
    operation: Literal["all-reduce", "all-reduce + norm", "all-gather", "all-to-all"]
    site: str  # the name of the module that issues it
    width: int  # of each token's result

    def __str__(self) -> str:
        return f"{self.operation} of {self.width} at {self.site}"
