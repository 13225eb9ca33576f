"""Finished responses, kept in memory for `previous_response_id`."""

import secrets
import threading
from collections import OrderedDict
from typing import NamedTuple

MAX_STORED_BYTES = 128 << 20
_OVERHEAD_BYTES = 512  # an entry's key and Python objects


class StoredResponse(NamedTuple):
    response: bytes  # as the client got it
    items: bytes  # the whole conversation up to its end, as JSON objects with commas between

    @property
    def size(self) -> int:
        return len(self.response) + len(self.items) + _OVERHEAD_BYTES


class ResponseStore:
    """Drops what was least recently used. It may be used from any thread."""

    def __init__(self) -> None:
        self.size = 0
        self._entries: OrderedDict[str, StoredResponse] = OrderedDict()
        self._lock = threading.Lock()

    @staticmethod
    def new_id(request_id: str) -> str:
        """Whoever has the id can read the conversation, and a client chooses its request id."""
        return f"resp_{request_id}_{secrets.token_hex(16)}"

    def put(self, id: str, stored: StoredResponse) -> None:
        with self._lock:
            self._entries[id] = stored
            self.size += stored.size
            while self.size > MAX_STORED_BYTES:
                self.size -= self._entries.popitem(last=False)[1].size

    def get(self, id: str) -> StoredResponse | None:
        with self._lock:
            if id in self._entries:
                self._entries.move_to_end(id)
            return self._entries.get(id)

    def pop(self, id: str) -> StoredResponse | None:
        with self._lock:
            if stored := self._entries.pop(id, None):
                self.size -= stored.size
            return stored
