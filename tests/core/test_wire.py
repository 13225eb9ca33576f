"""Batched messages leave together at the loop's next turn, and never out of order."""

import asyncio
import socket

from aserve.core.messages import Abort
from aserve.core.wire import Wire


def test_batched_messages_wait_only_for_the_next_turn_or_the_next_plain_message():
    async def talk(ours: socket.socket, theirs: socket.socket) -> None:
        ids = []
        sender = await Wire(Abort, print, lambda: None).attach(ours)
        receiver = Wire(Abort, lambda message: ids.append(message.id), lambda: None)
        sender.send(Abort(0), batched=True)
        sender.send(Abort(1))
        sender.send(Abort(2), batched=True)
        sender.send(Abort(3), batched=True)
        receiver.data_received(theirs.recv(1024, socket.MSG_DONTWAIT))
        assert ids == [0, 1]
        await asyncio.sleep(0)
        receiver.data_received(theirs.recv(1024, socket.MSG_DONTWAIT))
        assert ids == [0, 1, 2, 3]
        sender.detach()

    ours, theirs = socket.socketpair()
    with ours, theirs:
        asyncio.run(talk(ours, theirs))
