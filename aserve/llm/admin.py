"""Change a model while it serves: its adapters, its weights, and whether it holds the device.

Changes are made one at a time. Each is written into the replicas' `Load` just before the ranks make
it, so ranks that fail in the middle are replaced by ones that have it.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress
from functools import wraps
from typing import Any, Concatenate, ParamSpec

from aserve.core.adapters import AdapterSource
from aserve.core.errors import EngineError, RequestError, StartupError
from aserve.core.messages import Command
from aserve.llm.adapters import AdapterRegistry, UnknownAdapter
from aserve.llm.dispatch import Dispatcher
from aserve.llm.generation import Generation
from aserve.llm.new_weights import find_weights
from aserve.llm.supervisor import Supervisor
from aserve.workers.deployment import Deployment

P = ParamSpec("P")
ASLEEP = "The model is asleep. Call wake_up first."
_POLL_SECONDS = 0.005


def _exclusive(
    change: Callable[Concatenate["Admin", P], Awaitable[None]],
) -> Callable[Concatenate["Admin", P], Coroutine[Any, Any, None]]:
    """The change waits for its turn, and is completed even if its caller leaves."""

    @wraps(change)
    async def run(self: "Admin", /, *arguments: P.args, **keywords: P.kwargs) -> None:
        async def in_turn() -> None:
            async with self._turn:
                if self._dispatcher.error:
                    raise self._dispatcher.error
                if self._supervisors[0].load.pooling:
                    raise RequestError(f"{change.__name__} is only for models that generate.")
                try:
                    await change(self, *arguments, **keywords)
                except StartupError as refusal:
                    raise RequestError(str(refusal)) from None

        self._changes.add(task := asyncio.create_task(in_turn()))
        task.add_done_callback(self._changes.discard)
        await asyncio.wait([task])
        if task.cancelled():
            raise EngineError("The model has been closed.")
        task.result()

    return run


class Admin:
    """A change that is refused raises `RequestError`, and leaves everything as it was."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self.adapters = AdapterRegistry()
        self.asleep = False  # from the moment that it is asked to sleep
        self._dispatcher = dispatcher
        self._turn = asyncio.Lock()
        self._changes: set[asyncio.Task[None]] = set()
        self._released = False  # the ranks have given up their memory

    def submit(self, generation: Generation) -> None:
        adapter = generation.job.sampling.adapter
        if self.asleep and not self._dispatcher.error:
            self._dispatcher.refuse(generation, EngineError(ASLEEP))
        elif adapter and adapter not in self.adapters.held:
            self._dispatcher.refuse(generation, EngineError("Its adapter has been unloaded."))
        else:
            self._dispatcher.submit(generation)

    async def postpone_recovery(self, failed: Supervisor) -> None:
        """New ranks would take the memory that the model has lent to another program."""
        if self._released:
            await failed.close()
            await _until(lambda: not self._released)

    async def close(self) -> None:
        for change in self._changes:
            change.cancel()
        await asyncio.gather(*self._changes, return_exceptions=True)
        self.adapters.close()

    @_exclusive
    async def load_adapter(self, name: str, folder: str, *, replace: bool = True) -> None:
        registry = self.adapters
        if (old := registry.named.get(name)) and not replace:
            raise RequestError(
                f"An adapter named {name} is loaded. Set load_inplace to replace it."
            )
        try:
            new = await asyncio.to_thread(registry.read, name, folder)
            async with self._groups_at_rest():
                readers = await self._ask(Command("read adapters", adapters=[new]))
                if await self._serving() != readers:
                    raise EngineError("The ranks failed while they read the adapter. Try again.")
                # Requests that have just looked up the old one's id may still be on their way.
                await self._keep_adapters(readers, new, *filter(None, [old]))
            registry.named = registry.named | {name: new}
        except (StartupError, EngineError):
            with suppress(EngineError):
                await self._keep_adapters(self._deployments())
            raise

    @_exclusive
    async def unload_adapter(self, name: str) -> None:
        registry = self.adapters
        if name not in registry.named:
            raise UnknownAdapter(name)
        registry.named = {key: each for key, each in registry.named.items() if key != name}
        with suppress(EngineError):
            await self._keep_adapters(self._deployments())

    @_exclusive
    async def update_weights(self, model: str) -> None:
        config, options = self._supervisors[0].load.config, self._supervisors[0].load.options
        folder = str(await asyncio.to_thread(find_weights, model, config, options.hf_overrides))
        async with self._groups_at_rest():
            await self._ask(Command("check weights", folder))
        async with self._without_requests():
            deployments = await self._serving()
            for supervisor in self._supervisors:
                supervisor.load.weights = folder
            await _tell(deployments, Command("update weights", folder))
            await self._forget_prefixes(deployments)
        await self._serving()

    @_exclusive
    async def reset_prefix_cache(self) -> None:
        await self._forget_prefixes(self._deployments())

    @_exclusive
    async def sleep(self) -> None:
        if self.asleep:
            return
        self.asleep = True
        try:
            async with self._without_requests():
                deployments = await self._serving()
                self._released = True
                await _tell(deployments, Command("prepare to sleep"))
        except StartupError:
            self.asleep = self._released = False
            raise
        await _tell(deployments, Command("sleep"))
        await self._forget_prefixes(deployments)

    @_exclusive
    async def wake_up(self) -> None:
        if not self.asleep:
            return
        try:
            await _tell(self._deployments(), Command("wake up"))
        except StartupError:
            await _tell(self._deployments(), Command("sleep"))
            raise
        await _tell(self._deployments(), Command("settle"))  # for adapters that came meanwhile
        self.asleep = self._released = False
        await self._serving()

    @property
    def _supervisors(self) -> list[Supervisor]:
        return self._dispatcher.supervisors

    def _deployments(self) -> list[Deployment]:
        return [s.deployment for s in self._supervisors if s.deployment and s.state == "ready"]

    async def _serving(self) -> list[Deployment]:
        """Wait for replicas that are starting, which might otherwise miss a change."""
        supervisors = self._supervisors
        await _until(lambda: self._released or all(s.state != "restarting" for s in supervisors))
        if self._dispatcher.error:
            raise self._dispatcher.error
        return self._deployments()

    async def _ask(self, command: Command) -> list[Deployment]:
        """Returns who has agreed."""
        if not (deployments := await self._serving()):
            raise EngineError("The ranks failed while the model was asleep. Call wake_up first.")
        await _run(deployments, command)
        return deployments

    @asynccontextmanager
    async def _without_requests(self, *, interrupt: bool = False) -> AsyncIterator[None]:
        """New requests wait. Open ones finish first, or with `interrupt` are resumed afterwards."""
        self._dispatcher.hold(open_ones=interrupt)
        try:
            await _until(lambda: self._dispatcher.drained)
            await _tell(await self._serving(), Command("settle"))
            yield
        finally:
            self._dispatcher.resume()

    def _groups_at_rest(self) -> AbstractAsyncContextManager[None]:
        """Groups that share experts get a command between different steps, unless none runs."""
        shared = self._supervisors[0].load.options.dp > 1
        return self._without_requests(interrupt=True) if shared else nullcontext()

    async def _keep_adapters(self, deployments: list[Deployment], *also: AdapterSource) -> None:
        """Free those that have neither a name nor an open request."""
        registry = self.adapters
        used = {each.job.sampling.adapter for each in self._dispatcher.ledger.open}
        older = (source for id, source in registry.held.items() if id in used)
        registry.held = {each.id: each for each in (*registry.named.values(), *older, *also)}
        kept = [*registry.held.values()]
        for supervisor in self._supervisors:
            supervisor.load.adapters = kept
        registry.delete_unused_copies()
        await _run(deployments, Command("keep adapters", adapters=kept))

    async def _forget_prefixes(self, deployments: list[Deployment]) -> None:
        await _tell(deployments, Command("forget prefixes"))
        self._dispatcher.forget_prefixes()


async def _run(deployments: list[Deployment], command: Command) -> None:
    """Raises a rank's refusal as `StartupError`, or else its failure as `EngineError`."""
    runs = (each.run(command) for each in deployments)
    errors = [*filter(None, await asyncio.gather(*runs, return_exceptions=True))]
    if errors:
        raise min(errors, key=lambda error: isinstance(error, EngineError))


async def _tell(deployments: list[Deployment], command: Command) -> None:
    """For a command that ranks which replace failed ones have no need of."""
    with suppress(EngineError):
        await _run(deployments, command)


async def _until(condition: Callable[[], bool]) -> None:
    while not condition():  # noqa: ASYNC110 (changes are rare, and an event would cost every step)
        await asyncio.sleep(_POLL_SECONDS)
