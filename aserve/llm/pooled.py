"""Embeddings or scores as Python programs read them."""

from collections.abc import Callable

from aserve.llm.awaited import Awaited, T
from aserve.llm.engine import Engine
from aserve.llm.host import EngineHost
from aserve.llm.packs import run_packs
from aserve.llm.pooling import PoolingJob, PoolingPreparer, require_pooling


class Pooled(Awaited[T]):
    """A request to embed or rerank."""

    def __init__(
        self,
        host: EngineHost,
        owner: object,
        prepare: Callable[[PoolingPreparer], PoolingJob],
        read: Callable[[PoolingJob], T],
    ) -> None:
        self._make_job, self._read_job = prepare, read
        super().__init__(host, owner)

    def _prepare(self, engine: Engine) -> None:
        self._job = self._make_job(require_pooling(engine.preparer))

    async def _run(self) -> None:
        await run_packs(self._host.engine, self._job.packs)

    def _read(self) -> T:
        return self._read_job(self._job)
