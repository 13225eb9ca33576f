"""The ranks' timelines, as a JSON trace that Perfetto opens."""

import os
from pathlib import Path
from typing import Any

from msgspec import json

from aserve.core.errors import StartupError
from aserve.core.messages import Span

_END = b"\n]\n"
_WAITER_TRACK = 1 << 16  # waits for the GPU overlap launches, so they get a track of their own


class TraceFile:
    """Valid after every write, so the trace of a run that crashed or hung can be read."""

    def __init__(self, path: str, ranks: int, *, resume: bool) -> None:
        file = Path(path).expanduser()
        resume = resume and file.is_file() and file.stat().st_size > 0
        names = [
            {"ph": "M", "name": "process_name", "pid": rank, "args": {"name": f"rank {rank}"}}
            for rank in range(ranks)
        ]
        try:
            self._file = file.open("r+b" if resume else "w+b")
            if not resume:
                self._write(b"[\n", names)
        except OSError as error:
            raise StartupError(f"The trace cannot be written: {error}") from None

    def add(self, rank: int, spans: list[Span]) -> None:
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
        self._file.seek(-len(_END), os.SEEK_END)
        self._write(b",\n", events)

    def close(self) -> None:
        self._file.close()

    def _write(self, opening: bytes, events: list[dict[str, Any]]) -> None:
        self._file.write(opening + b",\n".join(map(json.encode, events)) + _END)
        self._file.flush()
