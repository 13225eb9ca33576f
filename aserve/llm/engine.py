"""The frontend's core: it starts the replicas, and replaces those that fail while requests wait
or move to the others.

Everything here runs on one event loop: the server's, or the one in an `LLM`'s thread.
"""

import asyncio
import dataclasses
import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from aserve.core.drafter_files import find_drafter
from aserve.core.drafter_source import DrafterSource
from aserve.core.errors import EngineError, StartupError
from aserve.core.messages import Load, Progress
from aserve.core.model_config import ModelConfig
from aserve.core.options import Options
from aserve.core.overrides import FoundModel, find_model
from aserve.core.placement import check_layout
from aserve.core.pooling import PoolingConfig, check_pooling_options
from aserve.llm.admin import Admin
from aserve.llm.dispatch import Dispatcher
from aserve.llm.pooling import PoolingPreparer
from aserve.llm.prepare import Preparer
from aserve.llm.status import describe
from aserve.llm.supervisor import State, Supervisor
from aserve.workers.pool import Workers, launch_workers
from aserve.workers.trace import TraceFile

logger = logging.getLogger(__name__)


class Engine:
    def __init__(
        self,
        model: str,
        options: Options,
        workers: Workers | None = None,
        on_progress: Callable[[Progress], None] = lambda progress: None,
        *,
        offline: bool = False,
    ) -> None:
        self.model = model
        self.preparer: Preparer
        self.pooling: PoolingConfig | None = None  # known once the checkpoint is found
        self.supervisors: list[Supervisor] = []  # one for each replica
        self._dispatcher = dispatcher = Dispatcher(options.replicas)
        self.ledger, self.open = dispatcher.ledger, dispatcher.ledger.open
        self.admin = Admin(dispatcher)
        self.submit, self.abort = self.admin.submit, dispatcher.abort
        self._options = options
        self._offline = offline
        self._workers = workers
        self._own_workers: Workers | None = None
        self._on_progress = on_progress
        self.checkpoint: FoundModel | None = None
        self._drafter: DrafterSource | None = None
        self._trace: TraceFile | None = None
        self._started = False
        self._ending: State | None = None

    @property
    def state(self) -> State:
        """`ready` as long as any replica serves."""
        if self._ending or not self._started:
            return self._ending or "starting"
        if self.admin.asleep:
            return "sleeping"
        return "ready" if any(each.state == "ready" for each in self.supervisors) else "restarting"

    @property
    def may_take_images(self) -> bool:
        """Known from config.json, so it holds for requests that arrive during start-up too."""
        return bool(self.checkpoint and self.checkpoint.config.has_vision)

    def status(self) -> dict[str, Any]:
        described = describe(self.ledger, self.supervisors if self._started else [])
        described["adapters"] = [*self.admin.adapters.named]
        impl = self.checkpoint.config.model_impl if self.checkpoint else None
        return {"model": self.model, "model_impl": impl, "state": self.state, **described}

    def launch(self) -> None:
        """Start the ranks, which import torch while the caller does other work before `start`."""
        self._find_checkpoint()
        if self._workers is None:
            self._workers = self._own_workers = launch_workers(self._options)
        elif self._options.clustered and not self._own_workers:
            raise StartupError("A pool's ranks are already placed: leave out hosts and Ray, or it.")

    async def start(self) -> None:
        """Returns when every replica would serve at once. Call `close` whatever happens."""
        folder, config = await asyncio.to_thread(self._find_checkpoint)
        self.launch()
        kind: Callable[[Path, int], Preparer] = partial(Preparer, options=self._options)
        if self.pooling:
            kind = partial(PoolingPreparer, pooling=self.pooling)
        self.preparer = await asyncio.to_thread(kind, folder, config.vocab_size)
        if not self.pooling:
            await asyncio.to_thread(self.preparer.images.start, folder, config, self._options)
        self.preparer.adapters = adapters = self.admin.adapters
        if self._options.lora_modules:
            await asyncio.to_thread(adapters.start_with, self._options.lora_modules)
        if self._options.trace is not None:
            self._trace = TraceFile(self._options.trace, self._options.ranks)
        self.supervisors = [*map(self._supervisor, range(self._options.replicas))]
        try:
            async with asyncio.TaskGroup() as tasks:
                for supervisor in self.supervisors:
                    tasks.create_task(supervisor.start())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from errors.exceptions[0].__cause__
        self._settle_window(config)
        self._suggest_options()
        self._started = True
        self._dispatcher.begin(self.supervisors)

    async def supervise(self) -> None:
        """Replace ranks that fail, until cancelled. Raises `EngineError` if no replica is left."""
        async with asyncio.TaskGroup() as tasks:
            for supervisor in self.supervisors:
                tasks.create_task(self._keep_serving(supervisor))
        assert self._dispatcher.error
        raise self._dispatcher.error

    async def close(self) -> None:
        self._ending = self._ending or "closed"
        self._dispatcher.end_all(
            self._dispatcher.error or EngineError("The model has been closed.")
        )
        try:
            await self.admin.close()
            async with asyncio.TaskGroup() as tasks:
                for supervisor in self.supervisors:
                    supervisor.state = self._ending
                    tasks.create_task(supervisor.close())
        finally:
            if self._trace:
                self._trace.close()
            if hasattr(self, "preparer"):
                self.preparer.close()
            if self._own_workers:
                self._own_workers.close()

    def _find_checkpoint(self) -> tuple[Path, ModelConfig]:
        """The folder that the frontend reads, and the config, both with the overrides applied."""
        if self.checkpoint is None:
            found = find_model(self.model, self._options)
            if found.pooling:
                check_pooling_options(found.pooling, self._options)
            else:
                check_layout(found.config, self._options)
                self._drafter = find_drafter(self._options, found.frontend_folder, found.config)
            self.checkpoint, self.pooling = found, found.pooling
        return self.checkpoint.frontend_folder, self.checkpoint.config

    def _supervisor(self, replica: int) -> Supervisor:
        assert self._workers and self.checkpoint
        options, config = self._options, self.checkpoint.config
        load = Load(
            model=self.model,
            folder=str(self.checkpoint.folder),
            tokenizer=str(self.checkpoint.tokenizer),
            config=config,
            options=dataclasses.replace(options, dp=options.dp // options.replicas),
            tokenizer_size=min(self.preparer.tokenizer.size, config.vocab_size),
            replica=replica,
            replicas=options.replicas,
            drafter=self._drafter,
            pooling=self.pooling,
            images=None if self.pooling else self.preparer.images.support,
            adapters=[*self.admin.adapters.named.values()],
            offline=self._offline,
        )
        on_progress = partial(self._show_progress, replica)
        return Supervisor(load, self._workers, self._trace, self._dispatcher.take, on_progress)

    def _show_progress(self, replica: int, progress: Progress) -> None:
        """Replicas load side by side. One display follows the first that has not finished."""
        if not any(each.loading for each in self.supervisors[:replica]):
            self._on_progress(progress)

    def _settle_window(self, config: ModelConfig) -> None:
        """Any request has to fit any replica, and the ranks that may later replace it."""
        window = min(each.ready.capacity.max_model_len for each in self.supervisors)
        self.preparer.window = window
        if isinstance(self.preparer, PoolingPreparer):
            self.preparer.settle(self.supervisors[0].ready.capacity)
        for load in (each.load for each in self.supervisors):
            load.options = dataclasses.replace(load.options, max_model_len=window)
        if self._options.max_model_len is None and window < config.context_length:
            logger.warning(
                "The context length is cut from %d to %d tokens, which is what the cache holds.",
                config.context_length,
                window,
            )

    def _suggest_options(self) -> None:
        ranks = self.supervisors[0].ready.ranks
        if replicated := {rank.path.get("replicated", "none") for rank in ranks} - {"none"}:
            logger.warning(
                "These linears are in no column and row pair and stay replicated: %s. "
                "shard_all_unprocessed shards them.",
                "; ".join(sorted(replicated)),
            )
        if kind := ranks[0].path.get("unused_drafter"):
            logger.warning(
                "The checkpoint holds draft layers that are not in use. speculative=%s uses them.",
                kind,
            )

    async def _keep_serving(self, supervisor: Supervisor) -> None:
        """Returns when the replica has been given up."""
        dispatcher = self._dispatcher
        try:
            while True:
                failure = await supervisor.failure()
                convicted = dispatcher.evacuate(supervisor, failure)
                await self.admin.postpone_recovery(supervisor)
                await supervisor.replace(failure, dispatcher.waiting, probe=convicted)
                dispatcher.rejoin(supervisor)
        except Exception as error:
            supervisor.state = "failed"
            if left := sum(each.state != "failed" for each in self.supervisors):
                replica = supervisor.load.replica
                logger.error("Replica %d is given up, which leaves %d. %s", replica, left, error)
                dispatcher.retire(supervisor)
            else:
                self._ending = "failed"
                final = EngineError(f"The model can no longer be served. {error}")
                final.__cause__ = error
                dispatcher.end_all(final)
