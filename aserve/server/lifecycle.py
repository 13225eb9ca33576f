"""A server's life: listen, load, serve, drain, close."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
from collections.abc import Callable

from aiohttp import web

from aserve.core.errors import StartupError
from aserve.llm.engine import Engine
from aserve.server.app import build_app
from aserve.server.options import ServerOptions
from aserve.server.service import Service
from aserve.server.turnstile import Turnstile

logger = logging.getLogger(__name__)
_BACKLOG = 4096
_ACCEPTS_A_TURN = 32
_UNREAD_MILLISECONDS = 300_000  # then the kernel drops a client that has stopped reading
_FAREWELL_SECONDS = 2.0  # for the last events to reach clients


def listen(options: ServerOptions) -> socket.socket:
    """Take the port before anything slow, so that a busy one is known at once."""
    family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
    try:
        listener = socket.create_server((options.host, options.port), family=family)
    except (OSError, TypeError) as error:
        reason = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise StartupError(
            f"Cannot listen on {options.host}:{options.port}: {reason}. "
            "Choose another --port or --host."
        ) from None
    with contextlib.suppress(OSError):  # some sandboxes lack the option
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNREAD_MILLISECONDS)
    return listener


async def serve(
    engine: Engine,
    capacity: int,
    options: ServerOptions,
    listener: socket.socket,
    on_ready: Callable[[], None],
    stopping: asyncio.Future[None],
) -> None:
    """Until `stopping`. Raises `StartupError` or `EngineError` if the model cannot be served."""
    service = Service(engine, options.served_model_name or engine.model, capacity)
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
        await runner.setup()
        assert runner.server is not None
        turnstile = Turnstile(runner.server)
        # libuv accepts one connection for each socket and turn of the loop. With one socket, a
        # health check behind a crowd would wait until all of the crowd had been served.
        for each in [listener, *(listener.dup() for _ in range(_ACCEPTS_A_TURN - 1))]:
            doors.append(
                await loop.create_server(turnstile.connection, sock=each, backlog=_BACKLOG)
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


async def _start_and_supervise(service: Service, on_ready: Callable[[], None]) -> None:
    await service.engine.start()
    service.started.set()
    on_ready()
    await service.engine.supervise()


async def _drain(service: Service, seconds: float) -> None:
    if not service.idle.is_set():
        logger.warning("Open requests have %g s to finish. Signal again to exit now.", seconds)
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(service.idle.wait(), seconds)


def first_signal() -> asyncio.Future[None]:
    """Done at SIGINT or SIGTERM. A second one ends the process there and then."""
    loop = asyncio.get_running_loop()
    stopping: asyncio.Future[None] = loop.create_future()
    heard: list[int] = []

    # Not the loop's own kind of handler, which would have to wait while the ranks are closed.
    def hear(number: int, frame: object) -> None:
        if heard:
            os._exit(128 + number)  # the ranks see their front gone, and follow
        heard.append(number)
        loop.call_soon_threadsafe(stopping.set_result, None)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, hear)
    return stopping
