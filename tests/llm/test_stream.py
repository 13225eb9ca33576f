"""`LLM` and its streams, over scripted ranks."""

import asyncio
import gc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy
import pydantic
import pytest

from aserve import LLM, EngineError, StartupError
from tests.llm.scripted import ScriptedRanks, until
from tests.text.folders import TEMPLATES, TOOLS, write_folder
from tests.text.test_parser import ODD, OSLO, WRITTEN

HELLO = [{"role": "user", "content": "Hello"}]
ENDLESS = dict(ignore_eos=True)


@pytest.fixture
def ranks(monkeypatch):
    return ScriptedRanks().install(monkeypatch.setattr)


@pytest.fixture
def folder(tmp_path):
    return write_folder(tmp_path, TEMPLATES["hermes"], max_position_embeddings=60_000)


@pytest.fixture
def llm(ranks, folder):
    with LLM(folder) as llm:
        yield llm


def test_every_way_of_reading_from_any_loop_or_thread(llm, ranks):
    ranks.say("Hi 🦜")

    async def read():
        blocking = llm.generate("a").result().text  # as in a notebook's cell
        looped = "".join([str(token) async for token in llm.generate("a")])
        return {blocking, looped, (await llm.generate("a")).text}

    with ThreadPoolExecutor(4) as threads:
        assert [*threads.map(lambda _: asyncio.run(read()), range(8))] == [{"Hi 🦜"}] * 8
    stream = llm.generate(numpy.array([70, 71]), logprobs=2, prompt_logprobs=0)
    assert [token.text for token in stream] == ["H", "i", " ", "", "", "", "🦜", ""]
    reply = stream.result()
    assert (reply.token_ids, reply.finish_reason) == ([*ranks.script, 2], "stop")
    assert (reply.logprobs, reply.prompt_logprobs) == ([-1.0] * 8, [None, -2.0])
    assert reply.top_logprobs[0] == {ranks.script[0]: -1.0, 3: -2.0}
    assert [token.id for token in stream] == reply.token_ids


def test_reasoning_and_calls(llm, ranks):
    ranks.say(f"<think>Hm.</think>Wait.{WRITTEN[0][1]}")
    stream = llm.chat(HELLO, tools=TOOLS)
    tokens, reply = list(stream), stream.result()
    assert "".join(token.text for token in tokens) == reply.text == "Wait."
    assert "".join(token.reasoning for token in tokens) == reply.reasoning == "Hm."
    assert [call.arguments for call in reply.tool_calls] == [OSLO, ODD]


def test_a_pydantic_class_is_a_format(llm, ranks):
    ranks.say("{}")
    llm.chat(HELLO, response_format=pydantic.create_model("City", mayor=(str, ...))).result()
    assert "mayor" in ranks.submits[0].sampling.grammar


async def test_each_way_of_leaving_aborts(llm, ranks):
    streams = [llm.generate("a", **ENDLESS) for _ in range(5)]
    for _ in streams[0]:
        break
    async for _ in streams[1]:
        break
    assert streams[1].result().finish_reason == "abort"  # with no turn of the loop in between
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(streams[2], 0.01)
    with pytest.raises(ZeroDivisionError):
        async for _ in streams[3]:
            raise ZeroDivisionError
    streams[4].abort()
    assert [(await stream).finish_reason for stream in streams] == ["abort"] * 5
    await until(lambda: not ranks.current.requests)


@pytest.mark.parametrize(
    ("sampling", "words"),
    [
        (dict(temprature=1), "temprature. Did you mean temperature"),
        (dict(temperature=float("nan")), "temperature"),
        (dict(top_p=2), "top_p"),
        (dict(max_tokens="3"), "max_tokens"),
        (dict(logit_bias={9999999: 5}), "9999999"),
        (dict(stop=object()), "stop"),
    ],
)
def test_a_bad_value_is_raised_by_the_call(llm, sampling, words):
    with pytest.raises(ValueError, match=words):
        llm.generate("a", **sampling)


def test_a_bad_option_is_raised_at_once(folder):
    with pytest.raises(ValueError, match=r"max_model_length\. Did you mean max_model_len"):
        LLM(folder, max_model_length=5)


def test_vllms_names_for_the_layout(ranks, folder, monkeypatch):
    launched = []
    pool = SimpleNamespace(close=lambda: None)
    monkeypatch.setattr("aserve.llm.engine.launch_workers", lambda o: launched.append(o) or pool)
    with LLM(folder, tensor_parallel_size=2, pipeline_parallel_size=3, data_parallel_size=4):
        assert [(options.tp, options.pp, options.dp) for options in launched] == [(2, 3, 4)]
    with pytest.raises(ValueError, match="another name for tp"):
        LLM(folder, tensor_parallel_size=2, tp=4)


@pytest.mark.parametrize("layout", [{"tp": 64}, {"ep": 2}, {"pp": 64}], ids=str)
def test_an_impossible_layout_launches_no_rank(ranks, folder, monkeypatch, layout):
    launched = []
    monkeypatch.setattr("aserve.llm.engine.launch_workers", launched.append)
    with pytest.raises(StartupError, match="this model has"), LLM(folder, **layout):
        pass
    assert not launched


async def test_a_failed_start_reaches_whoever_waits(ranks, folder):
    ranks.failing_starts = 3
    with pytest.raises(StartupError, match="refused"):
        async with LLM(folder):
            pass
    with pytest.raises(StartupError, match="refused"):
        await LLM(folder).generate("a")
    with pytest.raises(StartupError, match="refused"):
        await asyncio.to_thread(LLM(folder).generate, "a")


async def test_closing_while_it_starts(ranks, folder):
    ranks.may_start.clear()
    llm = LLM(folder)
    stream = llm.generate("a")  # returns, although the ranks never come
    assert llm.status()["state"] == "starting"
    llm.close()
    with pytest.raises(EngineError, match="closed"):
        await stream


def test_closing_ends_open_requests_and_refuses_later_ones(llm):
    stream = llm.generate("a", **ENDLESS)
    llm.close()
    llm.close()
    for attempt in (stream.result, lambda: list(stream), lambda: llm.generate("a")):
        with pytest.raises(EngineError, match="closed"):
            attempt()


def test_a_dropped_llm_closes_once_its_streams_are_dropped(ranks, folder):
    stream = LLM(folder).generate("a", max_tokens=20, **ENDLESS)
    gc.collect()
    assert len(stream.result().token_ids) == 20
    del stream
    assert ranks.current.closed


def test_replicated_linears_are_named_once(ranks, folder, caplog):
    for replicated in ("none", "q_a_proj"):
        ranks.path["replicated"] = replicated
        with LLM(folder):
            pass
    assert ["replicated: q_a_proj." in message for message in caplog.messages] == [True]
