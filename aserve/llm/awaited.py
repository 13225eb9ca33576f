"""Work with one result, as Python programs read it: by `await` or `result()`."""

import asyncio
import threading
from abc import ABC, abstractmethod
from collections.abc import Generator
from concurrent.futures import CancelledError, Future
from typing import Any, Generic, TypeVar

from aserve.core.errors import EngineError
from aserve.llm.engine import Engine
from aserve.llm.futures import await_future, pending
from aserve.llm.host import EngineHost

T = TypeVar("T")


class Awaited(ABC, Generic[T]):
    """It is under way from the start. Cancelling a wait for it aborts it."""

    def __init__(self, host: EngineHost, owner: object, *, quick: bool = True) -> None:
        """Unless it is `quick` to prepare, it never holds up the caller's event loop for that."""
        self._host = host
        self._owner = owner  # a dropped `LLM` closes, but not while one of its requests is held
        self._running: Future[Future[None]] = pending()
        self._finished: Future[None] = pending()
        if (quick and host.started.done()) or asyncio._get_running_loop() is None:
            self._submit()
            self._running.result()  # a refusal is raised here
        else:  # the caller's loop must not wait for the ranks, nor the engine's for the tokenizer
            threading.Thread(target=self._submit, daemon=True).start()

    def abort(self) -> None:
        """Drop the inputs that have yet to run. Unless it had finished, the result is an error."""
        self._running.add_done_callback(lambda each: each.exception() or each.result().cancel())

    def result(self) -> T:
        self._refuse_fork()
        try:
            self._wait()
            return self._read()
        except BaseException:
            self.abort()
            raise

    def __await__(self) -> Generator[Any, None, T]:
        return self._finish().__await__()

    @abstractmethod
    def _prepare(self, engine: Engine) -> None: ...

    @abstractmethod
    async def _run(self) -> None:
        """On the engine's loop."""

    @abstractmethod
    def _read(self) -> T: ...

    def _wait(self) -> None:
        self._finished.result()

    async def _await(self) -> None:
        await await_future(self._finished)

    async def _finish(self) -> T:
        self._refuse_fork()
        try:
            await self._await()
            return await asyncio.to_thread(self._read)
        except BaseException:
            self.abort()
            raise

    def _refuse_fork(self) -> None:
        if not self._finished.done():
            self._host.refuse_fork()

    def _submit(self) -> None:
        try:
            self._host.started.result()
            self._prepare(self._host.engine)
            running = self._host.spawn(self._run)
        except Exception as error:
            self._running.set_exception(error)
            self._finished.set_exception(error)
        else:
            running.add_done_callback(self._settle)
            self._running.set_result(running)

    def _settle(self, running: Future[None]) -> None:
        try:
            running.result()
        except CancelledError:
            self._finished.set_exception(EngineError("The request was aborted."))
        except Exception as error:
            self._finished.set_exception(error)
        else:
            self._finished.set_result(None)
