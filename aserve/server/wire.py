"""JSON in, and JSON, events and errors out."""

from codecs import BOM_UTF8
from collections.abc import Container, Iterator
from typing import Any

import msgspec
from aiohttp import web

from aserve.core.errors import RequestError
from aserve.server.large_json import decode_in_pieces

MAX_BODY_BYTES = 16 << 20
MAX_CONTAINERS = 400_000
MAX_NESTING = 64
_DECODED_AT_ONCE = 256 << 10
_FREED_AT_ONCE = 1 << 16

encode = msgspec.json.Encoder().encode


class Refusal(Exception):
    """A request is turned away for a reason other than what it says."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code


def try_again(reason: str) -> Refusal:
    return Refusal(429, f"{reason} Try again shortly.", "rate_limit_exceeded")


def parse_body(body: bytes, names: Container[str] | None = None) -> dict[str, Any]:
    """The request's fields, less those that are null, which clients send to mean the default.

    A large body's fields that are not among `names` are dropped as they are read.
    """
    fields = parse_object(body.removeprefix(BOM_UTF8), "The body", names)
    # JSON has one kind of number, and some encoders write every one with a point.
    return {
        name: int(value) if isinstance(value, float) and value.is_integer() else value
        for name, value in fields.items()
        if value is not None
    }


def parse_object(body: bytes, subject: str, names: Container[str] | None = None) -> dict[str, Any]:
    # Each array or object takes a hundred bytes or more once it is decoded.
    containers = 0
    for start in range(0, len(body), _DECODED_AT_ONCE):  # in slices, to let go of the GIL
        end = start + _DECODED_AT_ONCE
        containers += body.count(b"{", start, end) + body.count(b"[", start, end)
    if containers > MAX_CONTAINERS:
        raise RequestError(f"{subject} opens more brackets than the limit of {MAX_CONTAINERS}.")
    try:
        large = len(body) > _DECODED_AT_ONCE
        fields = decode_in_pieces(body, names) if large else msgspec.json.decode(body)
    except RecursionError:
        raise _too_deep(subject) from None
    except ValueError as error:
        raise RequestError(f"{subject} is not valid JSON: {error}.") from None
    if not isinstance(fields, dict):
        raise RequestError(f"{subject} must be a JSON object.")
    if containers > MAX_NESTING and sum(1 for _ in _levels(fields)) > MAX_NESTING:
        raise _too_deep(subject)
    return fields


def count_values(fields: dict[str, Any]) -> int:
    """How many members the object and all that is nested in it have."""
    return sum(sum(map(len, level)) for level in _levels(fields))


def dismantle(fields: dict[str, Any]) -> None:
    """Free the arrays and objects one at a time. Freed at once, they would hold the GIL."""
    for level in [*_levels(fields)]:
        while level:
            container = level.pop()
            while isinstance(container, list) and len(container) > _FREED_AT_ONCE:
                del container[-_FREED_AT_ONCE:]
            container.clear()


def _levels(fields: dict[str, Any]) -> Iterator[list[Any]]:
    """The arrays and objects at each depth."""
    level: list[Any] = [fields]
    while level:
        yield level
        members = (each.values() if isinstance(each, dict) else each for each in level)
        level = [value for values in members for value in values if isinstance(value, dict | list)]


def _too_deep(subject: str) -> RequestError:
    return RequestError(f"{subject} is nested deeper than the limit of {MAX_NESTING} levels.")


def json_response(content: object, status: int = 200) -> web.Response:
    body = content if isinstance(content, bytes) else encode(content)
    return web.Response(body=body, status=status, content_type="application/json")


def data_event(content: object) -> bytes:
    return b"data: %b\n\n" % encode(content)


def named_event(name: str, /, **fields: object) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (name.encode(), encode({"type": name, **fields}))


def describe_error(status: int, error: Exception) -> dict[str, Any]:
    """In OpenAI's shape, which also has all that Anthropic's has."""
    kinds = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}
    return {
        "message": str(error).encode(errors="replace").decode(),
        "type": kinds.get(status, "invalid_request_error" if status < 500 else "api_error"),
        "param": getattr(error, "param", None),
        "code": getattr(error, "code", None),
    }
