"""A reply as Python programs read it: by `for`, `async for`, `await` or `result()`."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from concurrent.futures import Future
from typing import Any

from aserve.core.errors import EngineError
from aserve.llm.futures import await_future, pending
from aserve.llm.generation import Generation
from aserve.llm.host import EngineHost
from aserve.llm.prepare import Job, Preparer
from aserve.llm.reply import Reply
from aserve.llm.results import Completion, Token


class Ticket:
    """A request's way to the engine's thread, and the way back for word of its progress."""

    def __init__(self, host: EngineHost) -> None:
        self._host = host
        self.reply: Future[Reply] = pending()
        self._waiters: list[tuple[Callable[[], bool], Future[None]]] = []
        self._lock = threading.Lock()

    def submit(self, prepare: Callable[[Preparer], Job]) -> None:
        engine = self._host.engine
        try:
            self._host.started.result()
            generation = Generation(prepare(engine.preparer), engine.preparer.tokenizer, self._wake)
            if not self._host.call(engine.submit, generation):
                raise EngineError("The model has been closed.")
        except Exception as error:
            self.reply.set_exception(error)
        else:
            self.reply.set_result(Reply(generation))

    def abort(self) -> None:
        self.reply.add_done_callback(self._abort)

    def when(self, condition: Callable[[], bool]) -> Future[None]:
        if not condition():
            self._host.refuse_fork()
        future: Future[None] = pending()
        with self._lock:
            self._waiters.append((condition, future))
        self._wake()
        return future

    def _wake(self) -> None:
        with self._lock:
            for waiter in [each for each in self._waiters if each[0]()]:
                self._waiters.remove(waiter)
                waiter[1].set_result(None)

    def _abort(self, reply: Future[Reply]) -> None:
        if not reply.exception() and not (generation := reply.result().generation).ended:
            self._host.call(self._host.engine.abort, generation)


class Stream:
    """A request that is under way. Leaving a loop over it, or cancelling a wait, aborts it."""

    def __init__(self, ticket: Ticket, owner: object) -> None:
        self._ticket = ticket
        self._owner = owner  # a dropped `LLM` closes, but not while one of its streams is held
        self._tokens: list[Token] = []
        self._reading = threading.Lock()

    def abort(self) -> None:
        """Stop generating. The reply so far stays readable, and its finish_reason is "abort"."""
        self._ticket.abort()

    def result(self) -> Completion:
        """Wait for the whole reply."""
        try:
            reply = self._ticket.reply.result()
            self._ticket.when(lambda: reply.generation.ended).result()
        except BaseException:
            self.abort()
            raise
        return self._completion(reply)

    def __await__(self) -> Generator[Any, None, Completion]:
        return self._finish().__await__()

    def __iter__(self) -> Iterator[Token]:
        try:
            reply, index = self._ticket.reply.result(), 0
            while True:
                if change := self._awaited(reply, index):
                    change.result()
                if (token := self._token(reply, index)) is None:
                    return
                yield token
                index += 1
        finally:
            self.abort()

    def __aiter__(self) -> AsyncIterator[Token]:
        return _AsyncTokens(self)

    async def _finish(self) -> Completion:
        try:
            reply = await await_future(self._ticket.reply)
            await await_future(self._ticket.when(lambda: reply.generation.ended))
        except BaseException:
            self.abort()
            raise
        return self._completion(reply)

    def _awaited(self, reply: Reply, index: int) -> Future[None] | None:
        """What to wait for, if anything, until that token exists or never will."""

        def decided() -> bool:
            return reply.generation.ended or len(reply.generation.texts) > index

        return None if decided() else self._ticket.when(decided)

    def _token(self, reply: Reply, index: int) -> Token | None:
        generation = reply.generation
        with self._reading:
            while len(self._tokens) <= index and (delta := reply.read(1)):
                if delta.end > delta.start:
                    text = "".join(piece for kind, piece in delta.parts if kind == "text")
                    thought = "".join(piece for kind, piece in delta.parts if kind == "reasoning")
                    at = delta.start
                    self._tokens.append(
                        Token(generation.tokens[at], text, generation.logprobs[at], thought)
                    )
        return self._tokens[index] if index < len(self._tokens) else None

    def _completion(self, reply: Reply) -> Completion:
        self._token(reply, len(reply.generation.texts))  # so that a loop can still follow
        return reply.completion()


class _AsyncTokens:
    """Not a generator, which its loop would only get round to closing some time after a `break`."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._reply: Reply | None = None
        self._index = 0

    def __aiter__(self) -> AsyncIterator[Token]:
        return self

    async def __anext__(self) -> Token:
        stream = self._stream
        try:
            self._reply = self._reply or await await_future(stream._ticket.reply)
            if change := stream._awaited(self._reply, self._index):
                # Once tokens flow they wake the loop themselves, at less cost.
                await (asyncio.wrap_future(change) if self._index else await_future(change))
        except BaseException:
            stream.abort()
            raise
        if (token := stream._token(self._reply, self._index)) is None:
            raise StopAsyncIteration
        self._index += 1
        return token

    def __del__(self) -> None:
        self._stream.abort()
