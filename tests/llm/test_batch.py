"""`LLM.batch`, over scripted ranks."""

import asyncio
import io

import pytest

from aserve import LLM, EngineError
from tests.llm.scripted import ScriptedRanks, until
from tests.text.folders import write_folder

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def ranks(monkeypatch):
    return ScriptedRanks().install(monkeypatch.setattr)


@pytest.fixture
def llm(ranks, tmp_path):
    with LLM(write_folder(tmp_path), max_num_seqs=2) as llm:
        yield llm


async def test_each_item_gets_what_its_own_call_would_in_order(llm):
    items, asked = ["a", HELLO, [5, 6, 7], *("b" * n for n in range(2, 30))], dict(max_tokens=4)
    calls = (llm.chat if item is HELLO else llm.generate for item in items)
    wanted = [await call(item, seed=1, **asked) for call, item in zip(calls, items, strict=True)]
    batch = llm.batch(iter(items), seed=1, **asked)
    assert await batch == batch.result() == wanted
    assert await llm.batch([]) == []


def test_a_bad_item_is_named_before_any_runs(llm, ranks):
    for items, why in [
        (["a", "b" * 5000], "Item 1 of the batch: The prompt has"),
        (["a", HELLO, [{"content": "who?"}]], "Item 2 of the batch: .*role"),
        (["a", None], "Item 1 of the batch"),
        (HELLO, "must be a list of messages"),
        ("abc", "takes a list"),
    ]:
        with pytest.raises(ValueError, match=why):
            llm.batch(items)
    assert not ranks.submits


async def test_it_takes_turns_and_a_cancelled_wait_aborts_it(llm, ranks):
    ranks.paused = True
    batch = llm.batch(["a"] * 50)
    waiting = asyncio.ensure_future(batch)
    await asyncio.sleep(0)  # the wait begins
    await until(lambda: len(ranks.submits) == 4)
    waiting.cancel()
    await until(lambda: not ranks.current.requests)
    with pytest.raises(EngineError, match="aborted"):
        batch.result()
    assert len(ranks.submits) == 4


@pytest.mark.parametrize("change", ["sleep", "update_weights"])
def test_a_sleep_or_an_update_waits_for_all_of_it(llm, ranks, tmp_path, change):
    submitted = set()

    async def run(command):
        submitted.add(len(ranks.submits))

    ranks.current.run = run
    batch = llm.batch(["a"] * 40, max_tokens=4)
    llm.sleep() if change == "sleep" else llm.update_weights(tmp_path)
    assert len(batch.result()) == 40 and submitted == {40}


def test_closing_ends_it(llm, ranks):
    ranks.paused = True
    batch = llm.batch(["a"] * 50)
    llm.close()
    with pytest.raises(EngineError, match="closed"):
        batch.result()


@pytest.mark.parametrize("where", ["terminal", "notebook", "log"])
def test_the_bar_shows_only_where_somebody_watches(llm, monkeypatch, where):
    module = "ipykernel.iostream" if where == "notebook" else "io"
    members = dict(isatty=lambda _: where == "terminal", __module__=module)
    monkeypatch.setattr("sys.stderr", shown := type("Stream", (io.StringIO,), members)())
    llm.batch(["a"] * 3, max_tokens=2).result()
    assert (" 3 of 3 in " in shown.getvalue()) == (shown.getvalue() != "") == (where != "log")
