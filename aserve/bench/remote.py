"""Any server that speaks OpenAI's completions or chat completions."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from typing import Any

import aiohttp
import msgspec
from msgspec import Struct
from yarl import URL

from aserve.bench.target import Outcome, Request
from aserve.core.errors import StartupError

_FAULTS = (aiohttp.ClientError, TimeoutError, msgspec.DecodeError, UnicodeDecodeError)
_MAX_EVENT_BYTES = 1 << 24
_STREAM = {"stream": True, "stream_options": {"include_usage": True}}
_STATUS_SECONDS = 2


class _Delta(Struct, gc=False):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class _Choice(Struct, gc=False):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None


class _Details(Struct):
    cached_tokens: int | None = None


class _Usage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None


class _Event(Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


class _Status(Struct):
    drafted_tokens: int
    accepted_tokens: int


class _Model(Struct):
    id: str


class _Models(Struct):
    data: list[_Model]


_decode_event = msgspec.json.Decoder(_Event).decode


class _EventReader:
    """Turns a reply's bytes, cut anywhere, into an outcome."""

    def __init__(self, outcome: Outcome) -> None:
        self._outcome = outcome
        self._rest = b""
        self._pieces: list[str] = []
        self._usage = _Usage()
        self._finished_at: float | None = None

    def feed(self, data: bytes, now: float) -> None:
        *lines, self._rest = (self._rest + data).split(b"\n")
        if len(self._rest) > _MAX_EVENT_BYTES:
            raise msgspec.DecodeError(f"an event is over {_MAX_EVENT_BYTES:,} bytes long")
        pieces, known = self._pieces, len(self._pieces)
        for line in lines:
            if not line.startswith(b"data:"):
                continue
            if (payload := line[5:].strip()) == b"[DONE]":
                self._finished_at = self._finished_at or now
                continue
            event = _decode_event(payload or b"{}")
            for choice in event.choices or ():
                text = choice.text
                if delta := choice.delta:
                    text = delta.content or delta.reasoning or delta.reasoning_content
                if text:
                    pieces.append(text)
                if choice.finish_reason:
                    self._finished_at = now
            if event.usage:
                self._usage = event.usage
            if event.error:
                self._outcome.error = _complaint(payload)
        if len(pieces) > known:
            self._outcome.arrivals.append(now)

    def finish(self) -> None:
        self.feed(b"\n", time.perf_counter())
        outcome, usage = self._outcome, self._usage
        if self._finished_at is None:
            outcome.error = outcome.error or "The reply was not a complete stream of events."
            return
        outcome.text = "".join(self._pieces)
        outcome.arrivals = outcome.arrivals or [self._finished_at]  # no token had any text
        outcome.output_tokens = usage.completion_tokens or len(self._pieces)
        outcome.prompt_tokens = usage.prompt_tokens
        outcome.cached_tokens = (usage.prompt_tokens_details or _Details()).cached_tokens or 0


class RemoteTarget:
    def __init__(self, http: aiohttp.ClientSession, base: URL, model: str, silence: float) -> None:
        self._http, self._model, self._silence = http, model, silence
        self._completions, self._chat = base / "completions", base / "chat/completions"
        self._status = base.parent / "status"
        self.description = {"model": model, "url": _shown(base)}

    async def send(self, request: Request, outcome: Outcome) -> None:
        url, body = self._completions, dict[str, Any](prompt=request.prompt)
        if request.prompt is None:
            url, body = self._chat, {"messages": request.messages}
        data = msgspec.json.encode({"model": self._model} | body | request.sampling | _STREAM)
        reader = _EventReader(outcome)
        try:
            async with (
                asyncio.timeout(self._silence) as deadline,
                self._http.post(url, data=data) as reply,
            ):
                if reply.status != 200:
                    outcome.error, outcome.refused = await _refusal(reply), reply.status == 400
                    return
                renewal = 0.0
                while received := await reply.content.readany():
                    reader.feed(received, now := time.perf_counter())
                    if now > renewal:  # a new timer for each read would cost more than the parsing
                        renewal = now + self._silence / 100
                        deadline.reschedule(asyncio.get_running_loop().time() + self._silence)
            reader.finish()
        except _FAULTS as error:
            outcome.error = _describe(error)

    async def count_drafts(self) -> tuple[int, int]:
        """From aserve's `/status`, which other servers lack."""
        try:
            async with (
                asyncio.timeout(_STATUS_SECONDS),
                self._http.get(self._status) as reply,
            ):
                status = msgspec.json.decode(await reply.read(), type=_Status)
        except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError):
            return 0, 0
        return status.drafted_tokens, status.accepted_tokens


def api_base(address: str) -> URL:
    """The URL above `/completions`, from the server's root or from any of its OpenAI routes."""
    try:
        url = URL(address if "://" in address else f"http://{address}")
    except ValueError as error:
        raise StartupError(f"The server's URL is faulty: {error}.") from None
    if url.scheme not in ("http", "https") or not url.host:
        raise StartupError("Write the server's URL like http://127.0.0.1:8000.")
    path = url.path.rstrip("/")
    for route in ("/chat/completions", "/completions", "/models"):
        if path.endswith(route):
            return url.with_path(path.removesuffix(route))
    return url.with_path(path or "/v1")


@contextlib.asynccontextmanager
async def remote_target(
    address: str,
    *,
    model: str | None = None,
    api_key: str | None = None,
    wait: float = 0,
    silence: float = 600,
    keep_alive: bool = True,
) -> AsyncIterator[RemoteTarget]:
    base = api_base(address)
    headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
    if api_key:
        if base.user or not (api_key.isascii() and api_key.isprintable()):
            raise StartupError("The API key must be printable ASCII, and the URL name no user.")
        headers["Authorization"] = f"Bearer {api_key}"
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=not keep_alive),
        timeout=aiohttp.ClientTimeout(sock_connect=30),
        headers=headers,
    ) as http:
        if wait:
            await _wait_until_ready(http, base, wait)
        yield RemoteTarget(http, base, model or await _only_model(http, base, silence), silence)


async def _wait_until_ready(http: aiohttp.ClientSession, base: URL, seconds: float) -> None:
    try:
        async with asyncio.timeout(seconds):
            while True:
                with contextlib.suppress(aiohttp.ClientError):
                    async with http.get(base.parent / "health") as reply:
                        if reply.status < 500:  # a server without the route is up too
                            return
                await asyncio.sleep(0.05)
    except TimeoutError:
        raise StartupError(f"{_shown(base)} was not ready within {seconds:g} s.") from None


async def _only_model(http: aiohttp.ClientSession, base: URL, silence: float) -> str:
    try:
        async with asyncio.timeout(silence), http.get(base / "models") as reply:
            if reply.status != 200:
                advice = "Set --api-key." if reply.status in (401, 403) else "Check the URL."
                raise StartupError(f"{_shown(base)}/models: {await _refusal(reply)} {advice}")
            names = [each.id for each in msgspec.json.decode(await reply.read(), type=_Models).data]
    except _FAULTS as error:
        raise StartupError(
            f"{_shown(base)}/models: {_describe(error)} Check the URL, or give a server that is "
            "still starting time with --wait."
        ) from None
    if len(names) != 1:
        raise StartupError(f"The server has {len(names)} models. Choose with --model: {names[:9]}")
    return names[0]


async def _refusal(reply: aiohttp.ClientResponse) -> str:
    return f"HTTP {reply.status}: {_complaint(await reply.content.read(4096))}"


def _complaint(body: bytes) -> str:
    """The message in an error's body, as one line that cannot drive a terminal."""
    text = body.decode(errors="replace")
    with contextlib.suppress(ValueError, LookupError, TypeError):
        text = str(msgspec.json.decode(body)["error"]["message"])
    return "".join(filter(str.isprintable, " ".join(text.split())))[:400]


def _describe(error: Exception) -> str:
    if type(error) is TimeoutError:
        return "The server was silent for longer than --timeout."
    if isinstance(error, msgspec.DecodeError | UnicodeDecodeError):
        return f"The reply is not in OpenAI's form: {error}."
    return f"The connection failed: {_complaint(str(error).encode()) or type(error).__name__}."


def _shown(url: URL) -> str:
    return str(url.with_user(None))
