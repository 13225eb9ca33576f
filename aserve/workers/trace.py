"""The ranks' timelines, as a JSON trace that Perfetto opens."""

import logging
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import json

from aserve.core.errors import StartupError
from aserve.core.messages import Span

logger = logging.getLogger(__name__)

_END = b"\n]\n"
_WAITER_TRACK = 1 << 16  # waits for the GPU overlap launches, so they get a track of their own


class TraceFile:
    """Valid after every write, so the trace of a run that crashed or hung can be read."""

    def __init__(self, path: str, ranks: int) -> None:
        """`ranks` counts those of all replicas."""
        names = [
            {"ph": "M", "name": "process_name", "pid": rank, "args": {"name": f"rank {rank}"}}
            for rank in range(ranks)
        ]
        try:
            self._file = Path(path).expanduser().open("w+b")
            self._write(b"[\n", names)
        except OSError as error:
            raise StartupError(f"The trace cannot be written: {error}") from None

    def add(self, rank: int, spans: list[Span]) -> None:
        if self._file.closed:
            return
        events = [
            {
                "ph": "X",
                "name": span.name,
                "pid": rank,
                "tid": rank + _WAITER_TRACK * span.waiter,
                "ts": round(span.start * 1e6),
                "dur": round((span.start + span.seconds) * 1e6) - round(span.start * 1e6),
                "args": {} if span.step is None else {"step": span.step},
            }
            for span in spans
        ]
        try:
            self._file.seek(-len(_END), os.SEEK_END)
            self._write(b",\n", events)
        except OSError as error:
            logger.error("The trace ends here: %s", error)
            self.close()

    def close(self) -> None:
        with suppress(OSError):
            self._file.close()

    def _write(self, opening: bytes, events: list[dict[str, Any]]) -> None:
        self._file.write(opening + b",\n".join(map(json.encode, events)) + _END)
        self._file.flush()
