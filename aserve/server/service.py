"""Carry a generating request from its body to its last byte."""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any, TypeVar

from aiohttp import web

from aserve.core.errors import EngineError
from aserve.llm.engine import Engine
from aserve.llm.generation import Generation
from aserve.llm.prepare import Job, Preparer
from aserve.llm.reply import Reply
from aserve.server.translation import Translation
from aserve.server.wire import Refusal, encode, json_response, parse_body, read_body

T = TypeVar("T")
logger = logging.getLogger(__name__)
REQUEST_ID = ContextVar("request_id", default="")  # each request is handled by a task of its own

# Work below these sizes takes about a millisecond, less than a trip to another thread and back.
_LIGHT_TEXT_BYTES = 4 << 10
_LIGHT_ID_BYTES = 256 << 10
_LIGHT_TOKENS = 2048
_NO_GRAMMAR = frozenset(
    ("model", "prompt", "messages", "input", "system", "stream", "stream_options", "n", "seed")
)
_EVENT_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}


class Service:
    def __init__(self, engine: Engine, model: str, capacity: int) -> None:
        """`capacity` is how many requests may be open at once, running or waiting."""
        self.engine = engine
        self.model = model
        self.started = asyncio.Event()
        self.draining = False
        self.idle = asyncio.Event()
        self.idle.set()
        self._capacity = capacity
        self._handling = 0
        self._preparing = 0
        self._threads = ThreadPoolExecutor(4, "aserve-prepare")

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def generate(self, kind: type[Translation], request: web.Request) -> web.StreamResponse:
        self._handling += 1
        self.idle.clear()
        try:
            return await self._generate(kind, request)
        finally:
            self._handling -= 1
            if not self._handling:
                self.idle.set()

    async def answer(
        self, route: Callable[[Preparer, dict[str, Any]], object], request: web.Request
    ) -> web.Response:
        """For a route that needs no rank."""
        return json_response(
            await self._interpret(request, lambda body: encode(route(self.engine.preparer, body)))
        )

    async def _interpret(self, request: web.Request, read: Callable[[dict[str, Any]], T]) -> T:
        """Admit a request and pass its fields to `read`, off the loop unless that is quick."""
        body = await read_body(request)
        if self.draining:
            raise Refusal(503, "The server is shutting down.")
        if len(self.engine.open) + self._preparing >= self._capacity:
            message = f"The queue is full: {self._capacity} requests are open. Try again shortly."
            raise Refusal(429, message, "rate_limit_exceeded")
        self._preparing += 1
        try:
            await self.started.wait()
            if len(body) > _LIGHT_ID_BYTES:
                return await self._off_loop(lambda: read(parse_body(body)))
            fields = parse_body(body)
            if _is_light(fields, len(body)):
                return read(fields)
            return await self._off_loop(read, fields)
        finally:
            self._preparing -= 1

    async def _generate(self, kind: type[Translation], request: web.Request) -> web.StreamResponse:
        id = REQUEST_ID.get()

        def read(fields: dict[str, Any]) -> tuple[Translation, list[Job]]:
            translation = kind(id, self.model, self.engine.preparer)
            return translation, translation.jobs(fields)

        translation, jobs = await self._interpret(request, read)
        news, tokenizer = asyncio.Event(), self.engine.preparer.tokenizer
        replies = [Reply(Generation(job, tokenizer, news.set), i) for i, job in enumerate(jobs)]
        try:
            for reply in replies:
                self.engine.submit(reply.generation)
                if reply.index % 16 == 15:
                    await asyncio.sleep(0)
            if translation.stream:
                return await self._stream(request, translation, replies, news)
            return await self._whole(translation, replies, news)
        finally:  # also when the client has left, which cancels this task
            for reply in replies:
                self.engine.abort(reply.generation)
            _log(request, [reply.generation for reply in replies])

    async def _whole(
        self, translation: Translation, replies: list[Reply], news: asyncio.Event
    ) -> web.Response:
        cost = 0
        for generation in (reply.generation for reply in replies):
            while not generation.ended:
                news.clear()
                await news.wait()
            if generation.error:
                raise generation.error
            scored = len(generation.tokens) + len(generation.prompt_logprobs)
            cost += scored * (32 if generation.job.logprobs else 1)
        if cost < _LIGHT_TOKENS:
            return json_response(translation.whole(replies))
        return json_response(await self._off_loop(lambda: encode(translation.whole(replies))))

    async def _stream(
        self,
        request: web.Request,
        translation: Translation,
        replies: list[Reply],
        news: asyncio.Event,
    ) -> web.StreamResponse:
        """A client that stops reading stops only this task, and its tokens wait as numbers."""
        response = web.StreamResponse(headers=_EVENT_HEADERS)
        await response.prepare(request)
        if opening := translation.opening(replies):
            await response.write(opening)
        unfinished, data = replies, b""
        try:
            while unfinished:
                await news.wait()
                news.clear()
                for reply in unfinished:
                    while delta := reply.read():
                        if data:  # there is a backlog, and others want the loop too
                            await response.write(data)
                            await asyncio.sleep(0)
                        if delta.start or reply.generation.job.sampling.prompt_logprobs is None:
                            data = translation.events(reply, delta)
                        else:
                            data = await self._off_loop(translation.events, reply, delta)
                if (unfinished := [reply for reply in unfinished if not reply.ending]) and data:
                    await response.write(data)
                    data = b""
            data += translation.closing(replies)
        except EngineError as error:
            data += translation.failure(error)
        await response.write_eof(data)
        return response

    async def _off_loop(self, function: Callable[..., T], *arguments: object) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, function, *arguments)


def _is_light(fields: dict[str, Any], size: int) -> bool:
    """Whether there is little text to tokenize and, since a small one can be slow, no grammar."""
    prompt = fields.get("prompt")
    ids = isinstance(prompt, list) and prompt and isinstance(prompt[0], int)
    if size > _LIGHT_TEXT_BYTES and not (
        ids and "messages" not in fields and "input" not in fields
    ):
        return False
    return all(isinstance(value, int | float) or n in _NO_GRAMMAR for n, value in fields.items())


def _log(request: web.Request, generations: list[Generation]) -> None:
    endings = {str(each.error or each.finish_reason or "abort") for each in generations}
    logger.info(
        "%s %s: %d tokens in, %d out, %.2f s, %s",
        REQUEST_ID.get(),
        request.path,
        sum(len(each.job.prompt) for each in generations),
        sum(len(each.tokens) for each in generations),
        time.monotonic() - generations[0].began,
        ", ".join(sorted(endings)),
    )
