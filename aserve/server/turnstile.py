"""Lets a crowd's requests in a few at a time, so that it delays no stream and no health check."""

import asyncio
from collections.abc import Callable

_READS_A_TURN = 8


class Turnstile:
    def __init__(self, handler: Callable[[], asyncio.Protocol]) -> None:
        self._handler = handler
        self._held: dict[asyncio.Protocol, bytes] = {}  # at most one read a connection
        self._passed = 0

    def connection(self) -> asyncio.Protocol:
        return _Connection(self, self._handler())

    def offer(self, handler: asyncio.Protocol, data: bytes) -> None:
        if earlier := self._held.pop(handler, None):
            handler.data_received(earlier)
        if data.startswith(b"GET "):
            handler.data_received(data)
        elif self._passed < _READS_A_TURN:
            self._pass(handler, data)
        else:
            self._held[handler] = data

    def forget(self, handler: asyncio.Protocol) -> None:
        self._held.pop(handler, None)

    def _pass(self, handler: asyncio.Protocol, data: bytes) -> None:
        if not self._passed:
            asyncio.get_running_loop().call_soon(self._next_turn)
        self._passed += 1
        handler.data_received(data)

    def _next_turn(self) -> None:
        self._passed = 0
        while self._held and self._passed < _READS_A_TURN:
            handler = next(iter(self._held))
            self._pass(handler, self._held.pop(handler))


class _Connection(asyncio.Protocol):
    def __init__(self, turnstile: Turnstile, handler: asyncio.Protocol) -> None:
        self._turnstile, self._handler = turnstile, handler

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._handler.connection_made(transport)

    def data_received(self, data: bytes) -> None:
        self._turnstile.offer(self._handler, data)

    def pause_writing(self) -> None:
        self._handler.pause_writing()

    def resume_writing(self) -> None:
        self._handler.resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        self._turnstile.forget(self._handler)
        self._handler.connection_lost(exc)
