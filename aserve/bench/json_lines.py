"""Read a user's JSON-lines file, and name a bad line by its number."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import msgspec

from aserve.core.errors import StartupError

S = TypeVar("S", bound=msgspec.Struct)
_ADVICE = "Write one JSON object on each line, and nothing else."
_LINE_END = re.compile(r"\r*\n|\r")  # `splitlines` also cuts at characters that JSON strings hold


def read_json_lines(path: Path, kind: type[S]) -> Iterator[tuple[str, S]]:
    """Each line that is not blank, after the words that locate it. There is at least one."""
    text = _read_text(path)
    if not text.strip():
        raise StartupError(f"{path} is empty.")
    for number, line in enumerate(_LINE_END.split(text), 1):
        if not line.strip():
            continue
        origin = f"{path}, line {number}"
        if (first := line.lstrip()[0]) != "{":
            raise StartupError(f"{origin} begins with {first!r}. {_ADVICE}")
        try:
            record = json.loads(line)
            msgspec.json.encode(record)  # refuses half a surrogate pair, which no request can hold
            yield origin, msgspec.convert(record, kind, strict=False)
        except json.JSONDecodeError as error:
            fault = error.msg.removesuffix(" at")
            raise StartupError(f"{origin}, column {error.colno}: {fault}. {_ADVICE}") from None
        except (ValueError, RecursionError) as error:
            raise StartupError(f"{origin}: {str(error).replace('`$.', '`')[:300]}.") from None


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise StartupError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(error.encoding, errors="replace")
        raise StartupError(
            f"{path}, line {len(_LINE_END.split(before))}: this is not UTF-8 text. "
            "Save the file as UTF-8."
        ) from None
