"""The lines of a batch file, in OpenAI's format, read one at a time."""

import hashlib
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from pydantic import Field

from aserve.core.convert import InputModel, convert
from aserve.core.errors import RequestError, StartupError
from aserve.server.wire import MAX_BODY_BYTES, parse_object

ID_PREFIX = "batch_req_"
CustomId = Annotated[str, Field(min_length=1, max_length=1024)] | int


class _Named(InputModel):
    custom_id: CustomId


class _Request(InputModel):
    method: Literal["POST", "post"] = "POST"
    url: Literal[
        "/v1/chat/completions",
        "/v1/completions",
        "/v1/responses",
        "/v1/messages",
        "/v1/embeddings",
        "/v1/rerank",
        "/v2/rerank",
        "/rerank",
    ]
    body: dict[str, Any]


class Line(NamedTuple):
    number: int
    id: str  # of its row. It is a digest, so it also tells whether a row answers this very request
    custom_id: str | int | None = None
    url: str = ""
    body: bytes = b""
    fault: str | None = None  # why it cannot be sent

    def without_name(self, fault: str) -> "Line":
        return Line(self.number, _row_id([self.number, self.id]), fault=fault)


def read_lines(path: Path) -> Iterator[Line]:
    """The file's lines, without the blank ones."""
    try:
        if path.exists() and not path.is_file():
            raise StartupError(f"{path} is not a file, and a batch has to be read twice.")
        with path.open("rb") as file:
            encoding = json.detect_encoding(file.peek(4))
            text, number = io.TextIOWrapper(file, encoding, "surrogateescape"), 0
            while line := text.readline(MAX_BODY_BYTES):
                number += 1
                if len(line) == MAX_BODY_BYTES and line[-1] != "\n":
                    while (rest := text.readline(MAX_BODY_BYTES)) and rest[-1] != "\n":
                        pass
                    fault = f"The line is longer than the limit of {MAX_BODY_BYTES} characters."
                    yield Line(number, "").without_name(fault)
                elif line := line.lstrip("\ufeff").strip():  # joined files have marks within
                    yield _parse(number, line.encode(errors="surrogateescape"))
    except OSError as error:
        raise StartupError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise StartupError(f"{path} is not text. Save it as UTF-8.") from None


def _parse(number: int, data: bytes) -> Line:
    try:
        if data.startswith(b"["):
            raise RequestError("A batch file has one JSON object on each line, and no array.")
        fields = parse_object(data, "The line")
        line = Line(number, _row_id(fields), convert(fields, _Named).custom_id)
    except RequestError as error:
        return Line(number, _row_id(data)).without_name(str(error))
    try:
        request = convert(fields, _Request)
    except RequestError as error:
        return line._replace(fault=str(error))
    if request.body.get("stream"):
        return line._replace(fault="A batch cannot stream. Leave out `stream`.")
    if request.url == "/v1/responses":  # nothing could fetch it later
        request.body["store"] = False
    return line._replace(url=request.url, body=msgspec.json.encode(request.body))


def _row_id(content: object) -> str:
    canonical = msgspec.json.encode(content, order="sorted")
    return ID_PREFIX + hashlib.blake2b(canonical, digest_size=12).hexdigest()
