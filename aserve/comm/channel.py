"""Messages between ranks, by non-blocking MPI calls from the loop's thread alone."""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from typing import Any

from mpi4py import MPI
from msgspec import Struct, msgpack

MESSAGE_TAG = 1


class Channel:
    """Delivers each rank's messages in the order in which it sent them."""

    def __init__(self, world: MPI.Comm, incoming: Any, deliver: Callable[[int, Any], None]) -> None:
        self._world = world
        self._decode = msgpack.Decoder(incoming).decode
        self._deliver = deliver
        self._status = MPI.Status()
        self.transferring = False
        self.posted_at = 0.0  # when the latest send or receive began
        # MPI owns a buffer until its request completes, so each is kept beside its request.
        self._sends: list[tuple[MPI.Request, bytes]] = []
        self._receives: dict[int, deque[tuple[MPI.Request, bytearray]]] = defaultdict(deque)

    def send(self, ranks: Iterable[int], message: Struct) -> None:
        body = msgpack.encode(message)
        requests = [self._world.Isend(body, rank, MESSAGE_TAG) for rank in ranks]
        self._sends += [(request, body) for request in requests if not request.Test()]
        self.transferring |= bool(self._sends)
        self.posted_at = time.monotonic()

    def arriving(self) -> bool:
        return self._world.Iprobe(MPI.ANY_SOURCE, MESSAGE_TAG, self._status)

    def poll(self) -> None:
        # Sized by a probe, not posted in advance: a receiver that knows a large message is on its
        # way polls eagerly, and the message needs a call from it for every fragment.
        while self.arriving() or self.arriving():  # the first may only fetch what the second finds
            source, body = self._status.Get_source(), bytearray(self._status.Get_count())
            self._receives[source].append((self._world.Irecv(body, source, MESSAGE_TAG), body))
            self.posted_at = time.monotonic()
        for source, receives in self._receives.items():
            while receives and receives[0][0].Test():
                self._deliver(source, self._decode(receives.popleft()[1]))
        if self._sends:
            self._sends = [send for send in self._sends if not send[0].Test()]
        self.transferring = bool(self._sends) or any(self._receives.values())
