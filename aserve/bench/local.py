"""A model in this process, with no HTTP in between."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

from aserve.bench.target import Outcome, Request
from aserve.core.convert import convert
from aserve.core.errors import EngineError, RequestError
from aserve.llm.engine import Engine
from aserve.llm.generation import Generation
from aserve.llm.params import Params
from aserve.llm.prepare import Job
from aserve.text.chat import Chat


class LocalTarget:
    """It shares the engine's loop, as the server does, so no token has to cross a thread."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        status = engine.status()
        self.description = {
            "model": engine.model,
            "cache_tokens": status["cache_tokens"],
            "paths": [rank["path"] for rank in status["ranks"]],
        }

    async def send(self, request: Request, outcome: Outcome) -> None:
        try:
            job = await self._prepare(request)
        except RequestError as error:
            outcome.error, outcome.refused = str(error), True
            return
        ended = asyncio.Event()

        def note_arrival() -> None:
            if len(generation.tokens) > outcome.output_tokens:
                outcome.output_tokens = len(generation.tokens)
                outcome.arrivals.append(time.perf_counter())
            if generation.ended:
                ended.set()

        generation = Generation(job, self._engine.preparer.tokenizer, note_arrival)
        self._engine.submit(generation)
        try:
            await ended.wait()
        finally:
            self._engine.abort(generation)
        outcome.text = "".join(generation.texts)
        outcome.prompt_tokens, outcome.cached_tokens = len(job.prompt), generation.cached_tokens
        if generation.error:
            outcome.error = str(generation.error)

    async def count_drafts(self) -> tuple[int, int]:
        status = self._engine.status()
        return status["drafted_tokens"], status["accepted_tokens"]

    async def _prepare(self, request: Request) -> Job:
        preparer, params = self._engine.preparer, convert(request.sampling, Params)
        if request.prompt is not None:
            return preparer.completion(request.prompt, params)
        if (chat := convert({"messages": request.messages}, Chat)).has_images():
            return await asyncio.to_thread(preparer.chat, chat, params)
        return preparer.chat(chat, params)


@contextlib.asynccontextmanager
async def local_target(engine: Engine) -> AsyncIterator[LocalTarget]:
    async def supervise() -> None:
        with contextlib.suppress(EngineError):  # every request, open or later, is told
            await engine.supervise()

    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(engine.close)
        await engine.start()
        supervising = asyncio.create_task(supervise())
        try:
            yield LocalTarget(engine)
        finally:
            supervising.cancel()
            await asyncio.wait([supervising])
