"""A batch's output file, which is also the only record of what has been done."""

import fcntl
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import msgspec

from aserve.batch.requests import ID_PREFIX, Line, read_lines
from aserve.core.errors import StartupError

_ROW_START = b'{"id":"' + ID_PREFIX.encode()


class _Row(msgspec.Struct):
    id: str
    custom_id: str | int | None
    error: dict[str, Any] | None


class Results:
    """Rows are appended as their requests end, so a kill can cut only the last one short."""

    def __init__(self, source: Path, path: Path, undo: ExitStack) -> None:
        self.kept = self.missing = self.written = self.errors = 0
        self._source, self._path = source, path
        # A database with no name lives in a temporary file, so the ids take no memory.
        self._index = undo.enter_context(closing(sqlite3.connect("")))
        self._index.executescript(
            "PRAGMA journal_mode = OFF; PRAGMA cache_size = -512;"
            "CREATE TABLE rows (key TEXT PRIMARY KEY, id TEXT, number INTEGER) WITHOUT ROWID;"
            "CREATE TABLE lines (key TEXT PRIMARY KEY, number INTEGER) WITHOUT ROWID;"
        )
        if not source.exists():
            raise StartupError(f"There is no file {source}.")
        if path.exists() and path.samefile(source):
            raise StartupError(f"{path} is the input. Name another file for the output.")
        with self._writing():
            self._file = undo.enter_context(path.open("ab", buffering=0))
            if path.is_file():  # and not a pipe or a terminal
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._index_rows()
        self.missing = sum(1 for _ in self.missing_lines())

    def missing_lines(self) -> Iterator[Line]:
        """The input's lines that had no row in the output when this run began."""
        run = self._index.execute
        for line in read_lines(self._source):
            run("INSERT OR IGNORE INTO lines VALUES (?, ?)", (_key(line), line.number))
            (first,) = run("SELECT number FROM lines WHERE key = ?", (_key(line),)).fetchone()
            if first != line.number:
                line = line.without_name(f"Line {first} has the same custom_id, {_key(line)}.")
            row = run("SELECT id, number FROM rows WHERE key = ?", (_key(line),)).fetchone()
            if row is None:
                yield line
            elif row[0] != line.id:
                raise StartupError(
                    f"Line {row[1]} of {self._path} answers another request than line "
                    f"{line.number} of {self._source}, which has its custom_id, {_key(line)}. "
                    "Delete that row to have it run again, or name another output."
                )

    def write(self, line: Line, status: int | None = None, body: bytes = b"") -> None:
        """With the route's answer, unless the line had a fault of its own."""
        response = error = None
        if status is not None:
            request_id = line.id.removeprefix(ID_PREFIX)
            response = {"status_code": status, "request_id": request_id, "body": msgspec.Raw(body)}
        if status != 200:
            cause = msgspec.json.decode(body)["error"] if status else {"message": line.fault}
            error = {
                "code": cause.get("code") or cause.get("type") or "invalid_request_error",
                "message": f"Line {line.number}: {cause['message']}",
                "line": line.number,
            }
        row = {"id": line.id, "custom_id": line.custom_id, "response": response, "error": error}
        data = msgspec.json.encode(row) + b"\n"
        with self._writing():
            while data:
                data = data[self._file.write(data) :]
        self.written += 1
        self.errors += error is not None

    def _index_rows(self) -> None:
        decode, end = msgspec.json.Decoder(_Row).decode, 0
        with self._path.open("rb") as file:
            for number, data in enumerate(file, 1):
                if not data.endswith(b"\n") and _ROW_START.startswith(data[: len(_ROW_START)]):
                    self._file.truncate(end)
                    return
                end += len(data)
                if not (content := data.removeprefix(b"\xef\xbb\xbf").strip()):
                    continue
                try:
                    row = decode(content)
                except ValueError:
                    raise StartupError(
                        f"Line {number} of {self._path} is not a row of a batch's output, so "
                        "nothing is added to that file. Name another output."
                    ) from None
                entry = _key(row), row.id, number
                self._index.execute("INSERT OR REPLACE INTO rows VALUES (?, ?, ?)", entry)
                self.kept += 1
                self.errors += row.error is not None
                if not data.endswith(b"\n"):  # an editor has saved the file
                    self._file.write(b"\n")
                    return

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except BlockingIOError:
            raise StartupError(f"Another run is writing to {self._path}.") from None
        except OSError as error:
            raise StartupError(f"{self._path} cannot be written: {error.strerror}.") from None


def _key(each: Line | _Row) -> str:
    return each.id if each.custom_id is None else msgspec.json.encode(each.custom_id).decode()
