"""A server's life: listen, load, serve, drain, close."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Callable

from aiohttp import web

from aserve.llm.engine import Engine
from aserve.server.app import build_app
from aserve.server.options import ServerOptions
from aserve.server.service import HttpService
from aserve.server.tls import tls_context
from aserve.server.turnstile import Turnstile

logger = logging.getLogger(__name__)
_BACKLOG = 4096
_ACCEPTS_A_TURN = 32
_FAREWELL_SECONDS = 2.0  # for the last events to reach clients


async def serve(
    engine: Engine,
    capacity: int,
    options: ServerOptions,
    listener: socket.socket,
    on_ready: Callable[[], None],
    stopping: asyncio.Future[None],
) -> None:
    """Until `stopping`. Raises `StartupError` or `EngineError` if the model cannot be served."""
    service = HttpService(engine, options.names(engine.model), capacity)
    serving = asyncio.create_task(_start_and_supervise(service, on_ready))
    runner = web.AppRunner(
        build_app(service, options),
        access_log=None,
        handler_cancellation=True,  # a client that leaves takes its request with it
        shutdown_timeout=_FAREWELL_SECONDS,
    )
    loop = asyncio.get_running_loop()
    doors: list[asyncio.Server] = []
    try:
        tls = tls_context(options)
        await runner.setup()
        assert runner.server is not None
        turnstile = Turnstile(runner.server)
        # libuv accepts one connection for each socket and turn of the loop. With one socket, a
        # health check behind a crowd would wait until all of the crowd had been served.
        for each in [listener, *(listener.dup() for _ in range(_ACCEPTS_A_TURN - 1))]:
            doors.append(
                await loop.create_server(turnstile.connection, sock=each, backlog=_BACKLOG, ssl=tls)
            )
        await asyncio.wait([serving, stopping], return_when=asyncio.FIRST_COMPLETED)
        service.draining = True
        if service.started.is_set() and not serving.done():
            await _drain(service, options.drain_timeout)
    finally:
        serving.cancel()
        await asyncio.wait([serving])
        await engine.close()
        for door in doors:
            door.close()
        await runner.cleanup()
        service.close()
    if not serving.cancelled():
        serving.result()


async def _start_and_supervise(service: HttpService, on_ready: Callable[[], None]) -> None:
    await service.engine.start()
    service.started.set()
    on_ready()
    await service.engine.supervise()


async def _drain(service: HttpService, seconds: float) -> None:
    if not service.idle.is_set():
        logger.warning("Open requests have %g s to finish. Signal again to exit now.", seconds)
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(service.idle.wait(), seconds)
