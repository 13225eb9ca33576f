import asyncio
from functools import partial

from aserve.llm.waker import Waker
from tests.llm.scripted import until


async def test_a_lone_reader_is_woken_at_once():
    waker, woken = Waker(), asyncio.Event()
    waker.due[woken.set] = None
    waker.release()
    assert woken.is_set()


async def test_a_crowd_takes_turns_in_order_and_a_first_token_passes_it():
    waker, woken = Waker(), []
    readers = [partial(woken.append, index) for index in range(200)]
    waker.due = dict.fromkeys(readers)
    waker.release()
    assert woken == [*range(64)]
    waker.due |= dict.fromkeys(readers)  # another step: those still waiting keep their places
    waker.urgent.append(partial(woken.append, "first"))
    waker.release()
    await until(lambda: not waker.due)
    assert woken == [*range(64), "first", *range(64, 200), *range(64)]
