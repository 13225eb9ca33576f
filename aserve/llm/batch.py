"""Many prompts or conversations at once, with one `Completion` for each."""

import asyncio
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager

from aserve.core.errors import RequestError
from aserve.llm.awaited import Awaited
from aserve.llm.engine import Engine
from aserve.llm.generation import Generation
from aserve.llm.host import EngineHost
from aserve.llm.prepare import Job, Preparer
from aserve.llm.progress import progress_bar
from aserve.llm.reply import Reply
from aserve.llm.results import Completion

_REDRAW_SECONDS = 0.2
_IMAGE_THREADS = 16


class Batch(Awaited[list[Completion]]):
    """Every item is checked before any runs, so a bad one costs no work that is then lost."""

    def __init__(
        self,
        host: EngineHost,
        owner: object,
        items: Sequence[Callable[[Preparer], Job]],
        under_way: set[Future[None]],
    ) -> None:
        """`under_way` has a future for it until it ends."""
        self._items = items
        self._replies: list[Reply] = []
        self._ended = 0
        self._reading = threading.Lock()
        super().__init__(host, owner, quick=False)
        under_way.add(self._finished)
        self._finished.add_done_callback(under_way.discard)

    def _prepare(self, engine: Engine) -> None:
        def prepare(index: int) -> Job:
            with naming_item(index):
                return self._items[index](engine.preparer)

        # A conversation with images mostly waits for the processes that decode them.
        with ThreadPoolExecutor(_IMAGE_THREADS) as threads:
            each = threads.map if engine.may_take_images else map
            self._jobs = [*each(prepare, range(len(self._items)))]

    async def _run(self) -> None:
        """The ranks hold twice what they can run, so other requests do not wait for all of it."""
        engine, jobs = self._host.engine, iter(self._jobs)
        rows = sum(each.ready.capacity.rows * len(each.groups) for each in engine.supervisors)
        try:
            async with asyncio.TaskGroup() as tasks:
                for _ in range(min(2 * rows, len(self._jobs))):
                    tasks.create_task(self._run_in_turn(engine, jobs))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _run_in_turn(self, engine: Engine, jobs: Iterator[Job]) -> None:
        for job in jobs:
            await self._generate(engine, job)
            self._ended += 1

    async def _generate(self, engine: Engine, job: Job) -> None:
        ended = asyncio.Event()

        def wake() -> None:
            if generation.ended:
                ended.set()

        generation = Generation(job, engine.preparer.tokenizer, wake)
        self._replies.append(Reply(generation))
        engine.submit(generation)
        try:
            await ended.wait()
        finally:
            engine.abort(generation)
        if generation.error:
            raise generation.error

    def _read(self) -> list[Completion]:
        with self._reading:
            return [reply.completion() for reply in self._replies]

    def _wait(self) -> None:
        with progress_bar(len(self._items), lambda: self._ended) as redraw:
            while wait([self._finished], _REDRAW_SECONDS).not_done:
                redraw()
        self._finished.result()

    async def _await(self) -> None:
        waiting = asyncio.ensure_future(super()._await())
        try:
            with progress_bar(len(self._items), lambda: self._ended) as redraw:
                while not (await asyncio.wait([waiting], timeout=_REDRAW_SECONDS))[0]:
                    redraw()
            waiting.result()
        finally:
            waiting.cancel()


@contextmanager
def naming_item(index: int) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise RequestError(f"Item {index} of the batch: {error}", error.param, error.code) from None
