"""Decode a large JSON document in pieces, so that other threads get the GIL between them.

A decoder holds the GIL for a whole call, and one call over 14 MB of keys or numbers would stop
every stream for half a second. This module only finds where the members of arrays and objects
begin and end. msgspec decodes and checks them, a piece at a time.
"""

import re
from collections.abc import Container
from typing import Any

from msgspec.json import decode

PIECE_BYTES = 32 << 10

_INSIDE_STRING = re.compile(rb'[^"\\]*+(?:\\.[^"\\]*+)*+', re.DOTALL)
# Stops at a bracket, or at a string that does not end in reach. The group is the last comma.
_UP_TO_BRACKET = re.compile(rb'(?:[^"\[\]{},]+|"%b"|(,))*' % _INSIDE_STRING.pattern, re.DOTALL)
_BLANKS = re.compile(rb"[ \t\r\n]*")
_SCALAR = re.compile(rb"[\w.+-]*")
_CLOSERS = {b"[": b"]", b"{": b"}"}


def decode_in_pieces(data: bytes, keys: Container[str] | None = None) -> Any:
    """Like `msgspec.json.decode`. If `keys` are given, only those members of an object are kept.

    The others are checked and dropped a piece at a time, since freeing them at once is slow too.
    """
    value, end = _value(data, 0, keys)
    if end != len(data):
        raise _malformed(end)
    return value


def _value(data: bytes, start: int, keys: Container[str] | None = None) -> tuple[Any, int]:
    """The value that begins here, and where the blanks after it end."""
    start = _skip(_BLANKS, data, start)
    first = data[start : start + 1]
    if first in _CLOSERS:
        value, end = _container(data, start, keys)
    else:
        quoted = first == b'"'
        end = _skip(_INSIDE_STRING, data, start + 1) + 1 if quoted else _skip(_SCALAR, data, start)
        value = decode(memoryview(data)[start:end])
    return value, _skip(_BLANKS, data, end)


def _container(data: bytes, start: int, keys: Container[str] | None) -> tuple[Any, int]:
    opener = data[start : start + 1]
    closer, at = _CLOSERS[opener], _skip(_BLANKS, data, start + 1)
    whole = decode(opener + closer)
    if data[at : at + 1] == closer:
        return whole, at + 1
    while True:
        if (end := _end_of_small_members(data, at)) > at:
            if not (piece := decode(opener + data[at:end] + closer)):
                raise _malformed(at)
        elif opener == b"[":
            member, end = _value(data, at, None if keys is None else ())
            piece = [member]
        else:
            key, end = _value(data, at)
            if not isinstance(key, str) or data[end : end + 1] != b":":
                raise _malformed(at)
            member, end = _value(data, end + 1, None if keys is None or key in keys else ())
            piece = {key: member}
        if opener == b"[":
            whole += piece if keys is None else ()
        else:
            whole |= piece if keys is None else {key: piece[key] for key in piece if key in keys}
        if data[end : end + 1] == closer:
            return whole, end + 1
        if data[end : end + 1] != b",":
            raise _malformed(end)
        at = end + 1


def _end_of_small_members(data: bytes, start: int) -> int:
    """The comma or bracket after the last whole member within one piece, or -1 if none fits."""
    limit, at, depth, comma = min(start + PIECE_BYTES, len(data)), start, 0, -1
    while match := _UP_TO_BRACKET.match(data, at, limit):
        at, comma = match.end(), comma if depth else max(comma, match.start(1))
        if at == limit or data[at] == ord('"'):
            break
        depth += 1 if data[at] in b"[{" else -1
        if depth < 0:
            return at
        at += 1
    return comma


def _skip(pattern: re.Pattern[bytes], data: bytes, at: int) -> int:
    while (match := pattern.match(data, at, at + PIECE_BYTES)) and match.end() > at:
        at = match.end()
    return at


def _malformed(at: int) -> ValueError:
    return ValueError(f"JSON is malformed near byte {at}")
