"""Embeddings or scores as Python programs read them: by `await` or `result()`."""

import asyncio
import threading
from collections.abc import Callable, Generator
from concurrent.futures import CancelledError, Future
from functools import partial
from typing import Any, Generic, TypeVar

from aserve.core.errors import EngineError
from aserve.llm.futures import await_future, pending
from aserve.llm.host import EngineHost
from aserve.llm.packs import run_packs
from aserve.llm.pooling import PoolingJob, PoolingPreparer, require_pooling

T = TypeVar("T")


class Pooled(Generic[T]):
    """A request to embed or rerank that is under way. Cancelling a wait for it aborts it."""

    def __init__(
        self,
        host: EngineHost,
        owner: object,  # a dropped `LLM` closes, but not while one of its requests is held
        prepare: Callable[[PoolingPreparer], PoolingJob],
        read: Callable[[PoolingJob], T],
    ) -> None:
        self._host, self._owner, self._read = host, owner, read
        self._running: Future[Future[None]] = pending()
        self._finished: Future[PoolingJob] = pending()
        if host.started.done() or asyncio._get_running_loop() is None:
            self._submit(prepare)
            self._running.result()  # a refusal is raised here
        else:  # the caller's loop must not wait for the ranks, nor the engine's for the tokenizer
            threading.Thread(target=self._submit, args=[prepare], daemon=True).start()

    def abort(self) -> None:
        """Drop the inputs that have yet to run. Unless it had finished, the result is an error."""
        self._running.add_done_callback(lambda each: each.exception() or each.result().cancel())

    def result(self) -> T:
        try:
            return self._read(self._finished.result())
        except BaseException:
            self.abort()
            raise

    def __await__(self) -> Generator[Any, None, T]:
        return self._finish().__await__()

    async def _finish(self) -> T:
        try:
            return await asyncio.to_thread(self._read, await await_future(self._finished))
        except BaseException:
            self.abort()
            raise

    def _submit(self, prepare: Callable[[PoolingPreparer], PoolingJob]) -> None:
        engine = self._host.engine
        try:
            self._host.started.result()
            job = prepare(require_pooling(engine.preparer))
            running = self._host.spawn(partial(run_packs, engine, job.packs))
        except Exception as error:
            self._running.set_exception(error)
            self._finished.set_exception(error)
        else:
            running.add_done_callback(partial(_settle, self._finished, job))
            self._running.set_result(running)


def _settle(finished: Future[PoolingJob], job: PoolingJob, running: Future[None]) -> None:
    try:
        running.result()
    except CancelledError:
        finished.set_exception(EngineError("The request was aborted."))
    except Exception as error:
        finished.set_exception(error)
    else:
        finished.set_result(job)
