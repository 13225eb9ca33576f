import asyncio
import random

import pytest

from aserve.server.turnstile import Turnstile


class Recorder(asyncio.Protocol):
    def __init__(self):
        self.data = b""

    def data_received(self, data):
        self.data += data


def connect(count):
    handlers = [Recorder() for _ in range(count)]
    turnstile = Turnstile(iter(handlers).__next__)
    return handlers, [turnstile.connection() for _ in handlers]


async def turns(count):
    for _ in range(count):
        await asyncio.sleep(0)


async def test_a_probe_passes_a_crowd_that_enters_in_order():
    (*crowd, probe), (*connections, probing) = connect(101)
    for connection in connections:
        connection.data_received(b"POST /")
    probing.data_received(b"GET /health")
    connections[-1].connection_lost(None)
    assert probe.data and [bool(each.data) for each in crowd] == [True] * 8 + [False] * 92
    await turns(1)
    assert [bool(each.data) for each in crowd] == [True] * 16 + [False] * 84
    await turns(12)
    assert [bool(each.data) for each in crowd] == [True] * 99 + [False]


@pytest.mark.parametrize("seed", range(5))
async def test_every_connection_keeps_its_bytes_in_order(seed):
    rng = random.Random(seed)
    handlers, connections = connect(30)
    sent = [b""] * 30
    for _ in range(1000):
        index, data = rng.randrange(30), rng.choice([b"GET ", b"POST ", b""]) + rng.randbytes(3)
        connections[index].data_received(data)
        sent[index] += data
        await turns(rng.random() < 0.05)
    await turns(5)
    assert [handler.data for handler in handlers] == sent
