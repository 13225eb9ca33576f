"""The frontend's core: it starts the ranks, holds every open request, and outlives their failures.

Everything here runs on one event loop: the server's, or the one in an `LLM`'s thread.
"""

import asyncio
import dataclasses
import itertools
import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import msgspec

from aserve.core.checkpoint import fetch_checkpoint
from aserve.core.errors import EngineError, StartupError
from aserve.core.messages import (
    Abort,
    Counters,
    FinishReason,
    Load,
    Output,
    Progress,
    Ready,
    Submit,
)
from aserve.core.model_config import ModelConfig, read_model_config
from aserve.core.options import Options
from aserve.core.placement import check_layout
from aserve.core.sampling import Sampling
from aserve.llm.generation import Generation
from aserve.llm.prepare import Preparer
from aserve.llm.triage import Triage
from aserve.llm.waker import Waker
from aserve.workers.deployment import Deployment
from aserve.workers.pool import Workers

logger = logging.getLogger(__name__)
State = Literal["starting", "ready", "restarting", "failed", "closed"]


class Engine:
    def __init__(
        self,
        model: str,
        options: Options,
        workers: Workers | None = None,
        on_progress: Callable[[Progress], None] = lambda progress: None,
    ) -> None:
        self.model = model
        self.state: State = "starting"
        self.on_end: Callable[[Generation], None] = lambda generation: None
        self.preparer: Preparer
        self.ready: Ready | None = None
        self.open: dict[Generation, None] = {}  # in order of arrival
        self._options = options
        self._workers = workers
        self._own_workers: Workers | None = None
        self._on_progress = on_progress
        self._checkpoint: tuple[Path, ModelConfig] | None = None
        self._load: Load
        self._deployment: Deployment | None = None
        self._submitted: dict[int, Generation] = {}  # the open requests that the ranks hold
        self._ids = itertools.count()
        self._triage = Triage()
        self._on_trial: Generation | None = None
        self._probed = asyncio.Event()
        self._waker = Waker()
        self._error = EngineError("The model has been closed.")
        self._counters = Counters()
        self._totals = dict.fromkeys(
            ("restarts", "prompt_tokens", "cached_tokens", "generated_tokens", "preemptions"), 0
        )

    def launch(self) -> None:
        """Start the ranks, which import torch while the caller does other work before `start`."""
        self._find_checkpoint()
        if self._workers is None:
            self._workers = self._own_workers = Workers(self._options.ranks)

    def _find_checkpoint(self) -> tuple[Path, ModelConfig]:
        if self._checkpoint:
            return self._checkpoint
        folder = fetch_checkpoint(self.model)
        config = read_model_config(folder)
        check_layout(config, self._options)
        self._checkpoint = folder, config
        return self._checkpoint

    async def start(self) -> None:
        """Returns when a request would be served at once. Call `close` whatever happens."""
        folder, config = await asyncio.to_thread(self._find_checkpoint)
        self.launch()
        self.preparer = await asyncio.to_thread(Preparer, folder, config.vocab_size)
        self._load = Load(
            model=self.model,
            folder=str(folder),
            config=config,
            options=self._options,
            tokenizer_size=min(self.preparer.tokenizer.size, config.vocab_size),
        )
        ready = await self._deploy()
        self.preparer.window = window = ready.capacity.max_model_len
        if self._options.max_model_len is None and window < config.context_length:
            logger.warning(
                "The context length is cut from %d to %d tokens, which is what the cache holds.",
                config.context_length,
                window,
            )
        replicated = {rank.path.get("replicated", "none") for rank in ready.ranks} - {"none"}
        if replicated:
            logger.warning(
                "These linears are in no column and row pair and stay replicated: %s. "
                "shard_all_unprocessed shards them.",
                "; ".join(sorted(replicated)),
            )
        # Open requests were fitted to this window, so later ranks have to offer it too.
        self._load.options = dataclasses.replace(self._options, max_model_len=window)
        self.state = "ready"

    async def supervise(self) -> None:
        """Replace ranks that fail, until cancelled. Raises `EngineError` when that cannot work."""
        try:
            while self._deployment:
                failure = await self._deployment.failure()
                if not self._deployment.restartable:
                    raise EngineError(f"{failure} Only their launcher can start them again.")
                await self._recover(failure)
        except Exception as error:
            self.state = "failed"
            self._error = EngineError(f"The model can no longer be served. {error}")
            self._end_all()
            raise self._error from error

    async def close(self) -> None:
        if self.state != "failed":
            self.state = "closed"
        self._end_all()
        try:
            await self._undeploy()
        finally:
            if hasattr(self, "preparer"):
                self.preparer.close()
            if self._own_workers:
                self._own_workers.close()

    def submit(self, generation: Generation) -> None:
        self.open[generation] = None
        if self.state in ("failed", "closed"):
            self._end(generation, error=self._error)
        elif self.state == "ready" and not self._on_trial:
            self._send(generation)

    def abort(self, generation: Generation) -> None:
        """Harmless for a request that has ended."""
        if generation in self.open:
            self._withdraw(generation)
            self._end(generation)
            if generation is self._on_trial:
                self._dispatch()

    def status(self) -> dict[str, Any]:
        counters, ready = self._counters, self.ready
        busy = itertools.chain(counters.busy_seconds, itertools.repeat(0.0))
        return {
            "model": self.model,
            "state": self.state,
            "ranks": [
                msgspec.structs.asdict(rank)
                | {"layers": [*rank.layers], "busy_seconds": next(busy)}
                for rank in (ready.ranks if ready else [])
            ],
            "running": counters.running,
            "waiting": max(0, len(self.open) - counters.running),
            "max_model_len": ready.capacity.max_model_len if ready else None,
            "cache_tokens": ready.capacity.cache_tokens if ready else 0,
            "free_cache_tokens": ready.capacity.free_tokens(counters.free_pages) if ready else 0,
            **self._totals,
        }

    async def _deploy(self) -> Ready:
        self._deployment = await Deployment.start(
            self._load, self._workers, on_output=self._take, on_progress=self._on_progress
        )
        self.ready = ready = self._deployment.ready
        self._counters = Counters(free_pages=ready.capacity.pages)
        return ready

    async def _undeploy(self) -> None:
        if self._deployment:
            await self._deployment.close()
            self._deployment = None

    async def _recover(self, failure: Exception) -> None:
        self.state = "restarting"
        began = time.monotonic()
        culprit = self._triage.blame(self._submitted.values())
        self._submitted.clear()
        self._counters = Counters()
        if culprit:
            blame = f"This request brought the ranks down each time it ran, also alone. {failure}"
            self._end(culprit, error=EngineError(blame))
        await self._undeploy()
        while self._deployment is None:
            if self._triage.hopeless:
                count = self._triage.fruitless
                raise EngineError(f"Its ranks failed {count} times with no progress. {failure}")
            logger.error("%s Starting new ranks for %d open requests.", failure, len(self.open))
            self._totals["restarts"] += 1
            try:
                await self._deploy()
                if culprit or not self.open:
                    await self._probe()
            except (StartupError, EngineError) as error:
                await self._undeploy()
                self._triage.fruitless += 1
                failure = error
        logger.warning("New ranks are serving after %.1f s.", time.monotonic() - began)
        self.state = "ready"
        self._dispatch()

    async def _probe(self) -> None:
        """Let new ranks show that they work, so that past failures stop counting against them."""
        assert self._deployment
        self._probed.clear()
        self._deployment.send(Submit(next(self._ids), [0], 1, Sampling(max_tokens=1)))
        answer = asyncio.create_task(self._probed.wait())
        failure = asyncio.create_task(self._deployment.failure())
        try:
            await asyncio.wait([answer, failure], return_when=asyncio.FIRST_COMPLETED)
        finally:
            answer.cancel()
            failure.cancel()
        if failure.done():
            raise failure.result()
        self._triage.fruitless = 0

    def _dispatch(self) -> None:
        """Give the ranks the request that has to run alone, or else all that they lack."""
        previous, self._on_trial = self._on_trial, self._triage.suspect()
        if previous and self._on_trial and previous is not self._on_trial:
            self._withdraw(previous)
        if self.state == "ready":
            for generation in [self._on_trial] if self._on_trial else self.open:
                if generation.id not in self._submitted:
                    self._send(generation)

    def _send(self, generation: Generation) -> None:
        assert self._deployment
        generation.id = next(self._ids)
        self._submitted[generation.id] = generation
        self._deployment.send(generation.submission())

    def _withdraw(self, generation: Generation) -> None:
        if self._submitted.pop(generation.id, None) and self._deployment:
            self._deployment.send(Abort(generation.id))

    def _take(self, output: Output) -> None:
        if self.state != "ready":
            if output.ids:
                self._probed.set()
            return
        submitted, finished = self._submitted, output.finished
        for id, count in output.cached_tokens.items():
            if (generation := submitted.get(id)) and not generation.tokens:
                generation.cached_tokens = count
        for id, scores in output.prompt_scores.items():
            if generation := submitted.get(id):
                generation.add_prompt_scores(scores)
        last = {id: index for index, id in enumerate(output.ids)} if finished else {}
        for index, id in enumerate(output.ids):
            if (generation := submitted.get(id)) is None:
                continue
            if not generation.tokens:
                self._count_first_token(generation)
            if index in output.alternatives:
                generation.alternatives.append(output.alternatives[index])
            finish = finished[id] if id in finished and index == last[id] else None
            if finish := generation.add(output.tokens[index], output.logprobs[index], finish):
                if id not in finished:
                    self._withdraw(generation)
                self._end(generation, finish)
            else:
                self._waker.due[generation.wake] = None
        for id, reason in output.failed.items():
            if generation := submitted.get(id):
                self._end(generation, error=EngineError(reason))
        self._count(output)
        self._waker.release()
        if self._on_trial:
            self._dispatch()

    def _count_first_token(self, generation: Generation) -> None:
        generation.first_token_at = time.monotonic()
        self._totals["prompt_tokens"] += len(generation.job.prompt)
        self._totals["cached_tokens"] += generation.cached_tokens
        self._waker.urgent.append(generation.wake)

    def _count(self, output: Output) -> None:
        if output.ids:
            self._triage.fruitless = 0
        self._totals["generated_tokens"] += len(output.ids)
        self._totals["preemptions"] += output.counters.preemptions - self._counters.preemptions
        self._counters = output.counters

    def _end(
        self,
        generation: Generation,
        reason: FinishReason | None = None,
        error: EngineError | None = None,
    ) -> None:
        del self.open[generation]
        self._submitted.pop(generation.id, None)
        generation.finish_reason, generation.error = reason, error
        generation.ended = True
        generation.wake()
        self.on_end(generation)

    def _end_all(self) -> None:
        for generation in list(self.open):
            self._end(generation, error=self._error)
