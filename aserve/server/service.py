"""Carry a request from its body to its last byte."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from aiohttp import web

from aserve.core.convert import InputModel
from aserve.core.errors import EngineError, Overloaded
from aserve.llm.admin import ASLEEP
from aserve.llm.engine import Engine
from aserve.llm.generation import Generation
from aserve.llm.pooling import PoolingJob, require_pooling
from aserve.llm.prepare import Job, Preparer
from aserve.server.admission import Admission, AdmittedChoices
from aserve.server.bodies import GenerationBody
from aserve.server.intake import Intake
from aserve.server.pooling import PoolingBody
from aserve.server.translation import Translation
from aserve.server.wire import Refusal, encode, json_response, try_again

T = TypeVar("T")
Body = TypeVar("Body", bound=InputModel)
logger = logging.getLogger(__name__)
REQUEST_ID = ContextVar("request_id", default="")  # each request is handled by a task of its own

_LIGHT_TOKENS = 2048  # writing this many takes less time than a trip to another thread and back
_LIGHT_VECTOR_BYTES = 16 << 10  # likewise
_WRITE_BYTES = 1 << 20
_EVENT_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}


class HttpService:
    def __init__(self, engine: Engine, names: list[str], capacity: int) -> None:
        """`capacity` is how many choices may be open at once, running or waiting."""
        self.engine = engine
        self.names, self.model = names, names[0]
        self.started = asyncio.Event()
        self.draining = False
        self.idle = asyncio.Event()
        self.idle.set()
        self._admission = Admission(engine, capacity)
        self._handling = 0
        self._intake = Intake(lambda: bool(engine.open), lambda: engine.may_take_images)
        self._writers = ThreadPoolExecutor(4, "aserve-write")

    @property
    def state(self) -> str:
        return "draining" if self.draining else self.engine.state

    def close(self) -> None:
        self._intake.close()
        self._writers.shutdown(wait=False, cancel_futures=True)

    async def generate(
        self,
        model: type[GenerationBody],
        translate: Callable[[str, str, Preparer], Translation],
        request: web.Request,
    ) -> web.StreamResponse:
        id = REQUEST_ID.get()

        def read(body: GenerationBody) -> tuple[Translation, list[Job], bool]:
            body.adapter = self.adapter_named(body.model)
            translation = translate(id, body.adapter or self.model, self.engine.preparer)
            return translation, translation.jobs(body), body.stream

        with self._delaying_shutdown():
            return await self._generate(request, *await self._interpret(request, model, read))

    async def pool(self, model: type[PoolingBody], request: web.Request) -> web.StreamResponse:
        """For a route that embeds or reranks."""

        def read(body: PoolingBody) -> tuple[PoolingBody, PoolingJob]:
            return body, body.job(require_pooling(self.engine.preparer))

        with self._delaying_shutdown():
            body, job = await self._interpret(request, model, read)
            try:
                await self._admission.run_packs(job.packs)
            finally:
                _log(request, job.packs)
            size = sum(len(pack.vectors) + len(pack.job.prompt) for pack in job.packs)
            pieces = body.reply(job, REQUEST_ID.get(), self.model)
            return await self._write(request, pieces, light=size < _LIGHT_VECTOR_BYTES)

    async def answer(
        self, model: type[Body], route: Callable[[Preparer, Body], object], request: web.Request
    ) -> web.Response:
        """For a route that needs no rank."""

        def read(body: Body) -> bytes:
            return encode(route(self.engine.preparer, body))

        return json_response(await self._interpret(request, model, read))

    async def read_body(self, request: web.Request, model: type[Body]) -> Body:
        """For a route that must get through however full the queue is."""
        data = await self._intake.receive(request)
        try:
            return (await self._intake.prepare(data, model, lambda body: [body]))[0]
        finally:
            self._intake.release(data)

    def adapter_named(self, model: object) -> str | None:
        """None for the base model, which answers to any name until there are adapters."""
        adapters = self.engine.admin.adapters.named
        if not adapters or model in (None, *self.names):
            return None
        if not isinstance(model, str) or model not in adapters:
            message = f"No model is named {str(model)[:256]!r}. GET /v1/models lists the names."
            raise Refusal(404, message, "model_not_found")
        return model

    @contextmanager
    def _delaying_shutdown(self) -> Iterator[None]:
        self._handling += 1
        self.idle.clear()
        try:
            yield
        finally:
            self._handling -= 1
            if not self._handling:
                self.idle.set()

    async def _interpret(
        self, request: web.Request, model: type[Body], read: Callable[[Body], T]
    ) -> T:
        data = await self._intake.receive(request)
        try:
            if self.draining:
                raise Refusal(503, "The server is shutting down.")
            self._admission.check_room()
            self._admission.preparing += 1
            try:
                await self.started.wait()
                return await self._intake.prepare(data, model, read)
            except Overloaded as error:
                raise try_again(str(error)) from None
            finally:
                self._admission.preparing -= 1
        finally:
            self._intake.release(data)

    async def _generate(
        self, request: web.Request, translation: Translation, jobs: list[Job], stream: bool
    ) -> web.StreamResponse:
        if self.engine.admin.asleep:
            raise Refusal(503, ASLEEP, "model_asleep")
        choices = AdmittedChoices(self._admission, jobs, translation.n)
        try:
            await choices.start()
            return await (self._stream if stream else self._whole)(request, translation, choices)
        finally:  # also when the client has left, which cancels this task
            choices.close()
            _log(request, [reply.generation for reply in choices.replies])

    async def _whole(
        self, request: web.Request, translation: Translation, choices: AdmittedChoices
    ) -> web.StreamResponse:
        cost = 0
        for generation in (reply.generation for reply in choices.replies):
            while not generation.ended:
                await choices.wait()
            if generation.error:
                raise generation.error
            cost += len(generation.tokens) * (32 if generation.job.logprobs else 1)
            cost += 16 * len(generation.prompt_logprobs) + len(generation.job.prompt) // 64
        pieces = translation.whole(choices.replies)
        return await self._write(request, pieces, light=cost < _LIGHT_TOKENS)

    async def _write(
        self, request: web.Request, pieces: Iterator[bytes], *, light: bool
    ) -> web.StreamResponse:
        if light:
            return json_response(b"".join(pieces))
        data = await self._off_loop(_next_write, pieces)
        if len(data) < _WRITE_BYTES:
            return json_response(data)
        response = web.StreamResponse(headers={"Content-Type": "application/json"})
        await response.prepare(request)
        while data:
            await response.write(data)
            data = await self._off_loop(_next_write, pieces)
        await response.write_eof()
        return response

    async def _stream(
        self, request: web.Request, translation: Translation, choices: AdmittedChoices
    ) -> web.StreamResponse:
        """A client that stops reading stops only this task, and its tokens wait as numbers."""
        response = web.StreamResponse(headers=_EVENT_HEADERS)
        await response.prepare(request)
        unfinished, data = choices.replies, b""
        if opening := translation.opening(unfinished):
            await response.write(opening)
        scored = unfinished[0].generation.job.sampling.prompt_logprobs is not None
        try:
            while unfinished:
                await choices.wait()
                for reply in (
                    filter(choices.has_prompt_scores, unfinished) if scored else unfinished
                ):
                    while delta := reply.read():
                        if data:  # there is a backlog, and others want the loop too
                            await response.write(data)
                            await asyncio.sleep(0)
                        if delta.start or not scored:
                            data = translation.events(reply, delta)
                        else:
                            data = await self._off_loop(translation.events, reply, delta)
                if (unfinished := [reply for reply in unfinished if not reply.ending]) and data:
                    await response.write(data)
                    data = b""
            data += translation.closing(choices.replies)
        except EngineError as error:
            data += translation.failure(error)
        await response.write_eof(data)
        return response

    async def _off_loop(self, function: Callable[..., T], *arguments: object) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._writers, function, *arguments)


def _next_write(pieces: Iterator[bytes]) -> bytes:
    """Join pieces into one write. Only the last write is shorter than `_WRITE_BYTES`."""
    data = bytearray()
    while len(data) < _WRITE_BYTES and (piece := next(pieces, None)) is not None:
        data += piece
    return bytes(data)


def _log(request: web.Request, generations: Sequence[Generation]) -> None:
    endings = {str(each.error or each.finish_reason or "abort") for each in generations}
    logger.info(
        "%(id)s %(route)s: %(prompt_tokens)d tokens in, %(generated_tokens)d out, "
        "%(seconds).2f s, %(ending)s",
        {
            "id": REQUEST_ID.get(),
            "route": request.path,
            "prompt_tokens": sum(len(each.job.prompt) for each in generations),
            "generated_tokens": sum(len(each.tokens) for each in generations),
            "seconds": round(time.monotonic() - generations[0].began, 3),
            "ending": ", ".join(sorted(endings)),
        },
    )
