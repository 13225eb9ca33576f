"""What a generating route has to supply: jobs from a body, and bytes from their replies."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from aserve.core.errors import EngineError
from aserve.llm.prepare import Job, Preparer
from aserve.llm.reply import Delta, Reply


class Translation(ABC):
    """One request. It does no I/O, so any of its methods may be run off the loop."""

    n = 1  # choices for each prompt

    def __init__(self, id: str, model: str, preparer: Preparer) -> None:
        self.id = id
        self.model = model
        self.preparer = preparer
        self.created = int(time.time())

    @abstractmethod
    def jobs(self, body: Any) -> list[Job]:
        """Read the route's body, and give one job for each prompt."""

    @abstractmethod
    def whole(self, replies: list[Reply]) -> Iterator[bytes]:
        """The unstreamed response, in pieces, so that a huge one is never held at once."""

    @abstractmethod
    def opening(self, replies: list[Reply]) -> bytes:
        """The events that begin a stream."""

    @abstractmethod
    def events(self, reply: Reply, delta: Delta) -> bytes: ...

    @abstractmethod
    def closing(self, replies: list[Reply]) -> bytes: ...

    @abstractmethod
    def failure(self, error: EngineError) -> bytes:
        """The events that end a stream instead, once it is too late for a status."""
