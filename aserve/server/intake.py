"""Receive, validate and prepare a request's body, on a thread where it delays the fewest others."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from aiohttp import web

from aserve.core.convert import InputModel, convert
from aserve.core.errors import RequestError
from aserve.server.bodies import GenerationBody
from aserve.server.messages_input import MessagesPrompt
from aserve.server.responses_input import ResponsesBody
from aserve.server.wire import (
    MAX_BODY_BYTES,
    Refusal,
    count_values,
    dismantle,
    parse_body,
    try_again,
)
from aserve.text.chat import Chat

T = TypeVar("T")
Body = TypeVar("Body", bound=InputModel)

MAX_HELD_BYTES = 128 << 20  # of all bodies that are arriving, or waiting to be prepared
# For a model that takes images: a photograph is megabytes of one string, which is cheap to parse.
MAX_BODY_BYTES_WITH_IMAGES = 32 << 20
MAX_HELD_BYTES_WITH_IMAGES = 512 << 20
# Validating, rendering and freeing more JSON values than this holds the GIL for long stretches.
MAX_VALUES_WHEN_BUSY = 200_000
_TOKEN_FIELDS = ("prompt", "tokens", "allowed_token_ids")  # their values are cheap
_HUGE_BODY_BYTES = 2 << 20
_BODY_SECONDS = 120
# Larger bodies take turns, or one pass of the loop would copy megabytes from each of many sockets.
_UNPACED_BYTES = 128 << 10
# Work below these sizes takes about a millisecond, less than a trip to another thread and back.
_LIGHT_TEXT_BYTES = 4 << 10
_LIGHT_ID_BYTES = 256 << 10
_LIGHT_PROMPTS = 16
_LIGHT_FIELDS = frozenset(
    ("model", "prompt", "messages", "input", "system", "stream_options", "cache_salt", "user")
)


class Intake:
    def __init__(
        self, is_busy: Callable[[], bool], has_vision: Callable[[], bool] = lambda: False
    ) -> None:
        self._is_busy, self._has_vision = is_busy, has_vision
        self._held_bytes = 0
        self._turn_to_read = asyncio.Lock()
        self._threads = ThreadPoolExecutor(4, "aserve-prepare")
        # Checking a grammar may take its whole time budget, and must not hold up other requests.
        self._threads_for_grammars = ThreadPoolExecutor(4, "aserve-prepare-grammar")
        # Decoded, a body takes many times its size, so huge ones are prepared one at a time.
        self._thread_for_huge = ThreadPoolExecutor(1, "aserve-prepare-huge")
        # These only wait, for a URL or for the processes that decode.
        self._threads_for_images = ThreadPoolExecutor(64, "aserve-prepare-images")

    def close(self) -> None:
        waiting = self._threads_for_grammars, self._threads_for_images
        for threads in (self._threads, self._thread_for_huge, *waiting):
            threads.shutdown(wait=False, cancel_futures=True)

    async def receive(self, request: web.Request) -> bytes:
        """The body, which counts as held until the caller passes it to `release`."""
        self._check_body(request.content_length or 0)
        try:
            if request.content.is_eof():  # a small body arrives with its headers
                data = request.content.read_nowait()
            else:
                data = await self._receive_pieces(request)
        except TimeoutError:
            raise Refusal(408, f"The body did not arrive within {_BODY_SECONDS} s.") from None
        except web.RequestPayloadError:
            raise RequestError("The body does not match its Content-Encoding or length.") from None
        self._check_body(len(data))
        self._held_bytes += len(data)
        return data

    def release(self, data: bytes) -> None:
        self._held_bytes -= len(data)

    async def prepare(self, data: bytes, model: type[Body], read: Callable[[Body], T]) -> T:
        """Validate the body as a `model`, and pass it to `read`."""
        fields = parse_body(data) if len(data) <= _LIGHT_ID_BYTES else None
        run = asyncio.get_running_loop().run_in_executor

        def read_unless_images(body: Body) -> T | Body:
            return body if self._has_images(body) else read(body)

        def validate_and_read() -> T | Body:
            body = convert(self._parse_large(data, model) if fields is None else fields, model)
            slow = isinstance(body, GenerationBody) and body.needs_grammar()
            return body if slow else read_unless_images(body)

        result: Any
        if fields is not None and _is_light(fields, len(data)):
            result = read_unless_images(convert(fields, model))
        elif len(data) > _HUGE_BODY_BYTES:
            result = await run(
                self._thread_for_huge, lambda: self._prepare_huge(data, model, read_unless_images)
            )
        else:
            result = await run(self._threads, validate_and_read)
        if isinstance(result, model):
            images = self._has_images(result)
            threads = self._threads_for_images if images else self._threads_for_grammars
            return await run(threads, read, result)
        return result  # type: ignore[no-any-return]

    def _has_images(self, body: InputModel) -> bool:
        chats = Chat, MessagesPrompt, ResponsesBody
        return self._has_vision() and isinstance(body, chats) and body.has_images()

    def _prepare_huge(self, data: bytes, model: type[Body], read: Callable[[Body], T]) -> T:
        fields = self._parse_large(data, model)
        try:
            return read(convert(fields, model))
        except RequestError:
            dismantle(fields)  # or the loop would free them, along with the error's traceback
            raise

    def _parse_large(self, data: bytes, model: type[InputModel]) -> dict[str, Any]:
        names = {field.alias or name for name, field in model.model_fields.items()}
        fields = parse_body(data, names)
        count = count_values({name: fields[name] for name in fields if name not in _TOKEN_FIELDS})
        if count > MAX_VALUES_WHEN_BUSY and self._is_busy():
            dismantle(fields)
            raise try_again(
                f"The body has {count} JSON values, and the limit is {MAX_VALUES_WHEN_BUSY} while "
                "other requests run."
            )
        return fields

    async def _receive_pieces(self, request: web.Request) -> bytes:
        pieces, size = [], 0
        try:
            async with asyncio.timeout(_BODY_SECONDS):
                async for piece in request.content.iter_any():
                    pieces.append(piece)
                    size += len(piece)
                    self._held_bytes += len(piece)
                    self._check_size(size)
                    if size > _UNPACED_BYTES:
                        async with self._turn_to_read:  # meanwhile aiohttp pauses the socket
                            await asyncio.sleep(0.001)
            if size <= _HUGE_BODY_BYTES:
                return b"".join(pieces)
            # Copying into fresh pages takes tens of milliseconds, and `join` releases the GIL.
            run = asyncio.get_running_loop().run_in_executor
            return await run(self._thread_for_huge, b"".join, pieces)
        finally:
            self._held_bytes -= size

    def _check_size(self, size: int) -> None:
        self._check_body(size)
        most = MAX_HELD_BYTES_WITH_IMAGES if self._has_vision() else MAX_HELD_BYTES
        if size > _HUGE_BODY_BYTES and self._held_bytes > most:
            raise try_again(f"Over {most} bytes of request bodies are waiting.")

    def _check_body(self, size: int) -> None:
        most = MAX_BODY_BYTES_WITH_IMAGES if self._has_vision() else MAX_BODY_BYTES
        if size > most:
            raise Refusal(413, f"The body is larger than the limit of {most} bytes.")


def _is_light(fields: dict[str, Any], size: int) -> bool:
    """Whether there is little text to tokenize and, since a small one can be slow, no grammar."""
    prompt = fields.get("prompt")
    ids = isinstance(prompt, list) and prompt and isinstance(prompt[0], int)
    if ids and "messages" not in fields and "input" not in fields:
        size = 0
    elif isinstance(prompt, list) and len(prompt) > _LIGHT_PROMPTS:
        return False
    return size <= _LIGHT_TEXT_BYTES and all(
        isinstance(value, int | float) or name in _LIGHT_FIELDS for name, value in fields.items()
    )
