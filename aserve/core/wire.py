"""Messages over the socket between the frontend and rank 0: a length, then MessagePack.

A `PickleBuffer` in a message is an *attachment*. Its bytes follow the message, and no loop ever
copies them all at once: an image's pixels can take a hundred megabytes.
"""

import asyncio
import mmap
import os
import socket
import struct
from collections.abc import Callable
from pickle import PickleBuffer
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
        self._decode = msgpack.Decoder(incoming, ext_hook=self._expect_attachment).decode
        self._on_message = on_message
        self._on_lost = on_lost
        self._unread = bytearray()
        self._unsent: list[bytes] = []
        self._message: Any = None  # the latest to be decoded, until its attachments are whole
        self._unfilled: list[memoryview] = []

    async def attach(self, connection: socket.socket) -> Self:
        """Use a copy of the socket, so that the connection can outlive this wire and its loop."""
        loop = asyncio.get_running_loop()
        if connection.family == socket.AF_UNIX:
            await loop.create_unix_connection(lambda: self, sock=connection.dup())
        else:
            await loop.create_connection(lambda: self, sock=connection.dup())
        return self

    def send(self, message: Struct, *, batched: bool = False) -> None:
        """`batched` messages of one turn of the loop share a write. The order is always kept."""
        attachments: list[memoryview] = []

        def attach(buffer: PickleBuffer) -> msgpack.Ext:
            attachments.append(buffer.raw())
            return msgpack.Ext(0, len(attachments[-1]).to_bytes(_HEADER))

        if self._transport.is_closing():
            return
        body = msgpack.encode(message, enc_hook=attach)
        self._unsent.append(len(body).to_bytes(_HEADER) + body)
        if attachments or not batched:
            self._flush()
            for data in attachments:
                self._transport.write(data)
        elif len(self._unsent) == 1:
            asyncio.get_running_loop().call_soon(self._flush)

    def detach(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        unread = self._unread
        unread += data
        while unread:
            if self._unfilled:
                self._fill_attachment()
            elif len(unread) >= (end := _HEADER + int.from_bytes(unread[:_HEADER])):
                self._message = self._decode(unread[_HEADER:end])
                del unread[:end]
            else:
                return
            if not self._unfilled:
                message, self._message = self._message, None
                self._on_message(message)

    def connection_lost(self, exc: Exception | None) -> None:
        self._on_lost()

    def _flush(self) -> None:
        unsent, self._unsent = self._unsent, []
        if unsent and not self._transport.is_closing():
            self._transport.write(b"".join(unsent))

    def _expect_attachment(self, code: int, size: memoryview) -> memoryview:
        """A mapping, unlike a bytearray, is not cleared first."""
        self._unfilled.append(memoryview(mmap.mmap(-1, int.from_bytes(size), mmap.MAP_PRIVATE)))
        return self._unfilled[-1]

    def _fill_attachment(self) -> None:
        rest = self._unfilled[0]
        count = min(len(rest), len(self._unread))
        rest[:count] = self._unread[:count]
        del self._unread[:count]
        self._unfilled[:1] = [rest[count:]] if count < len(rest) else []
