"""What a generating route has to supply: jobs from a body, and bytes from their replies."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

from aserve.core.errors import EngineError, RequestError
from aserve.llm.prepare import Job, Preparer
from aserve.llm.reply import Delta, Reply


class Translation(ABC):
    """One request. It does no I/O, so any of its methods may be run off the loop."""

    stream: bool

    def __init__(self, id: str, model: str, preparer: Preparer) -> None:
        self.id = id
        self.model = model
        self.preparer = preparer
        self.created = int(time.time())

    @abstractmethod
    def jobs(self, fields: dict[str, Any]) -> list[Job]:
        """Read the request, set `stream`, and give one job for each choice."""

    @abstractmethod
    def whole(self, replies: list[Reply]) -> dict[str, Any]:
        """The unstreamed response."""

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


def refuse_unsupported(fields: dict[str, Any], names: Iterable[str]) -> None:
    """For fields that would change the reply, so that ignoring them would be a silent fault."""
    for name in ("chat_template", *names):
        if fields.get(name):
            raise RequestError(f"{name} is not supported.", name)
