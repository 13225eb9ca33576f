"""Messages over the local socket between the frontend and rank 0: a length, then MessagePack."""

import asyncio
import os
import socket
import struct
from collections.abc import Callable
from typing import Any, Self, cast

from msgspec import Struct, msgpack

_HEADER = 4


def same_user(connection: socket.socket) -> bool:
    """An abstract socket leaves no file behind, and so has no permissions of its own."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return bool(struct.unpack("iII", credentials)[1] == os.geteuid())


class Wire(asyncio.Protocol):
    """Hands over each message in the callback that read it, with no task in between."""

    def __init__(
        self, incoming: Any, on_message: Callable[[Any], None], on_lost: Callable[[], None]
    ) -> None:
        self._decode = msgpack.Decoder(incoming).decode
        self._on_message = on_message
        self._on_lost = on_lost
        self._unread = bytearray()

    async def attach(self, connection: socket.socket) -> Self:
        """Use a copy of the socket, so that the connection can outlive this wire and its loop."""
        loop = asyncio.get_running_loop()
        await loop.create_unix_connection(lambda: self, sock=connection.dup())
        return self

    def send(self, message: Struct) -> None:
        if not self._transport.is_closing():
            body = msgpack.encode(message)
            self._transport.write(len(body).to_bytes(_HEADER) + body)

    def detach(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        unread = self._unread
        unread += data
        while len(unread) >= (end := _HEADER + int.from_bytes(unread[:_HEADER])):
            message = self._decode(unread[_HEADER:end])
            del unread[:end]
            self._on_message(message)

    def connection_lost(self, exc: Exception | None) -> None:
        self._on_lost()
