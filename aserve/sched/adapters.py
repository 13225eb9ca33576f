"""Which adapter has which of the device's slots. The ranks copy one in when a request needs it."""

from collections import OrderedDict
from collections.abc import Iterable
from itertools import islice

from aserve.sched.request import RequestState

_LOOK_AHEAD = 256  # waiting requests


class AdapterSlots:
    """Adapter 0 is the base model, which needs no slot."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._slots: OrderedDict[int, int] = OrderedDict()  # by adapter, least recently used first
        self._users: dict[int, int] = {}  # by adapter that has any: the requests that hold a row

    def next_request(self, waiting: Iterable[RequestState]) -> RequestState | None:
        """The oldest, or while that waits for a slot, the oldest that needs no new one.

        The adapter with the fewest users gets no more meanwhile, so its slot is sure to come free.
        """
        requests, users = iter(waiting), self._users
        oldest = next(requests, None)
        if oldest is None or len(users) < self._count or oldest.sampling.adapter in (0, *users):
            return oldest
        staying = {0, *users} - {min(users, key=users.__getitem__)}
        later = islice(requests, _LOOK_AHEAD)
        return next((each for each in later if each.sampling.adapter in staying), None)

    def acquire(self, adapter: int) -> int:
        """The adapter's slot on the device, or -1 for the base model."""
        slots = self._slots
        if not adapter:
            return -1
        if adapter not in slots:
            idle = (each for each in slots if each not in self._users)
            slots[adapter] = len(slots) if len(slots) < self._count else slots.pop(next(idle))
        slots.move_to_end(adapter)
        self._users[adapter] = self._users.get(adapter, 0) + 1
        return slots[adapter]

    def release(self, adapter: int) -> None:
        if self._users.get(adapter) == 1:
            del self._users[adapter]
        elif adapter:
            self._users[adapter] -= 1
