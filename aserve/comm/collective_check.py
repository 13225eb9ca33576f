"""Make sure of a collective before issuing it, for ranks that disagree in one would hang."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

from torch.distributed import Store  # type: ignore[attr-defined]

from aserve.core.collective import Collective
from aserve.core.errors import StartupError

_END = "the end of the step"


class CollectiveCheck:
    """Goes through the group's store, which has deadlines where collectives have none."""

    def __init__(
        self,
        store: Store,
        rank: int,
        ranks: Sequence[int],
        planned: list[Collective],
        patience: float,
    ) -> None:
        self.rank, self.ranks = rank, ranks
        self._store = store
        self._planned = [*map(str, planned), _END]
        self._patience = patience
        self._announced = 0
        self._rounds = 0
        self._checking = False

    @contextmanager
    def whole_step(self) -> Iterator[None]:
        """Outside this, `announce` does nothing."""
        self._checking = True
        try:
            yield
            self.announce(None)
        finally:
            self._checking = False

    def announce(self, collective: Collective | None) -> None:
        """Return once every rank has come to this same, planned collective, or the step's end."""
        if not self._checking:
            return
        index = self._announced % len(self._planned)
        self._announced += 1
        planned = self._planned[index]
        for rank, issued in self.exchange(str(collective or _END), planned).items():
            if issued != planned:
                raise StartupError(
                    f"Rank {rank} disagrees with the plan of rank {self.rank}: collective "
                    f"{index + 1} should be {planned}, but it came to {issued}. Check that all "
                    "ranks run the same aserve on the same checkpoint."
                )

    def exchange(self, said: str, occasion: str) -> dict[int, str]:
        """What each rank says at this point."""
        self._rounds += 1
        keys = {rank: f"collective check/{self._rounds}/{rank}" for rank in self.ranks}
        self._store.set(keys[self.rank], said)
        try:
            self._store.wait([*keys.values()], timedelta(seconds=self._patience))
        except RuntimeError:  # each kind of store raises its own subclass on a timeout
            if absent := [str(rank) for rank, key in keys.items() if not self._store.check([key])]:
                raise StartupError(
                    f"Rank {', '.join(absent)} did not come to {occasion} within "
                    f"{self._patience:g} s, while rank {self.rank} waited. If it is only slow, "
                    "raise stall_timeout."
                ) from None
        return {rank: self._store.get(key).decode() for rank, key in keys.items()}
