"""An engine on a thread and an event loop of its own, so that no caller's loop is needed."""

import asyncio
import atexit
import contextlib
import os
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future

import uvloop

from aserve.core.errors import EngineError
from aserve.llm.engine import Engine
from aserve.llm.futures import pending


class EngineHost:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._started: Future[None] = pending()
        self._pid = os.getpid()
        self._loop = uvloop.new_event_loop()
        self._closing = asyncio.Event()
        self._closed = False
        self._lock = threading.RLock()  # the garbage collector may close us from inside `call`
        self._thread = threading.Thread(target=self._run, name="aserve-engine", daemon=True)
        self._thread.start()

    @property
    def started(self) -> Future[None]:
        self.refuse_fork()
        return self._started

    def refuse_fork(self) -> None:
        if os.getpid() != self._pid:
            raise EngineError(
                "This LLM belongs to the process that made it: its engine runs on a thread, which "
                "a fork does not copy. Use threads, or make an LLM in a spawned process."
            )

    def call(self, function: Callable[..., object], *arguments: object) -> bool:
        """Have the engine's loop call a function soon. False if the engine is closed."""
        if os.getpid() != self._pid:
            return False
        with self._lock:
            if not self._closed:
                self._loop.call_soon_threadsafe(function, *arguments)
            return not self._closed

    def spawn(self, function: Callable[[], Coroutine[None, None, None]]) -> Future[None]:
        """Run a coroutine on the engine's loop. It must end when the engine's requests do."""
        self.refuse_fork()
        with self._lock:
            if self._closed:
                raise EngineError("The model has been closed.")
            return asyncio.run_coroutine_threadsafe(function(), self._loop)

    def close(self) -> None:
        atexit.unregister(self.close)
        if os.getpid() != self._pid:
            return
        with self._lock:
            self.call(self._closing.set)
            self._closed = True
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self) -> None:
        with contextlib.closing(self._loop):
            self._loop.run_until_complete(self._serve_until_closed())

    async def _serve_until_closed(self) -> None:
        serving = asyncio.create_task(self._serve())
        await self._closing.wait()
        serving.cancel()
        await asyncio.wait([serving])
        try:
            await self.engine.close()
        finally:
            if not self.started.done():
                self.started.set_exception(EngineError("The model was closed while it started."))

    async def _serve(self) -> None:
        try:
            await self.engine.start()
        except Exception as error:
            self.started.set_exception(error)
            await self.engine.close()
            return
        self.started.set_result(None)
        with contextlib.suppress(EngineError):  # every request, open or later, is told
            await self.engine.supervise()
        await self.engine.close()
