import socket

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aserve.bench.load import at_concurrency
from aserve.bench.remote import _EventReader, api_base, remote_target
from aserve.bench.target import Outcome
from aserve.bench.workloads import Style
from aserve.core.errors import StartupError
from tests.bench.servers import event


async def send(mock, form="ids", **options):
    async with remote_target(mock.url, **options) as target:
        (outcome,) = await at_concurrency(target, [Style(form).made_up(5, 3)], 1, lambda *_: None)
    return outcome


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.text(min_size=1), min_size=1), st.integers(1, 200), st.booleans())
def test_a_stream_reads_the_same_however_it_is_cut(pieces, size, crlf):
    stream = b": a comment\n\n" + b"".join(event(choices=[{"text": each}]) for each in pieces)
    stream += event(choices=[], usage={"prompt_tokens": 7, "completion_tokens": 99})
    stream = (stream + b"data:[DONE]").replace(b"\n", b"\r\n" if crlf else b"\n")
    reader = _EventReader(outcome := Outcome(0))
    for start in range(0, len(stream), size):
        reader.feed(stream[start : start + size], start + 1)
    reader.finish()
    assert (outcome.text, outcome.error) == ("".join(pieces), None)
    assert (outcome.prompt_tokens, outcome.output_tokens) == (7, 99)
    assert 1 <= len(outcome.arrivals) == len(set(outcome.arrivals)) <= len(pieces)


@pytest.mark.parametrize("form", ["ids", "chat"])
async def test_the_first_token_is_the_first_with_text(mock, form):
    mock.first_seconds = 0.1  # a chat's role has been sent by then
    outcome = await send(mock, form)
    assert outcome.text == " a a a" and outcome.arrivals[0] - outcome.began >= 0.09


@pytest.mark.parametrize(
    ("ending", "complaint"),
    [
        (None, "The connection failed"),
        (b"", "not a complete stream"),
        (b"data: <html>\n\n", "not in OpenAI's form"),
        (b'data: {"choices": [{"text": "\xff"}]}\n\n', "not in OpenAI's form"),
        (event(error={"message": "out of\n\x1b[2Jmemory"}) + b"data: [DONE]\n", "out of [2Jmemory"),
    ],
)
async def test_a_broken_reply_is_a_failure(mock, ending, complaint):
    mock.ending = ending
    assert complaint in (await send(mock)).error


async def test_the_timeout_bounds_a_silence_and_not_a_reply(mock):
    mock.pieces, mock.gap_seconds = lambda body: ["a"] * 60, 0.02
    assert (await send(mock, model="mock", silence=1)).error is None
    mock.gap_seconds = 0.5
    assert "silent" in (await send(mock, model="mock", silence=0.1)).error


async def test_waiting_choosing_a_model_and_sending_the_key(mock):
    mock.unhealthy_polls, mock.models = 3, ["one", "two"]
    with pytest.raises(StartupError, match=r"2 models.*--model.*two"):
        await send(mock, wait=30)
    assert mock.unhealthy_polls == -1
    await send(mock, model="two", api_key="secret", keep_alive=False)
    assert mock.bodies[0]["model"] == "two" and mock.keys == {"Bearer secret"}
    with pytest.raises(StartupError, match="API key"):
        await send(mock, api_key="a\r\nb: c")


async def test_a_server_that_is_not_there(mock):
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        mock.url = f"http://me:secret@127.0.0.1:{unlistening.getsockname()[1]}"
        for wait, complaint in [(0, "--wait"), (0.2, "not ready within")]:
            with pytest.raises(StartupError, match=complaint) as caught:
                await send(mock, wait=wait)
            assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    "path", ["", "/", "/v1", "/v1/", "/v1/completions", "/v1/chat/completions"]
)
def test_urls_as_users_write_them(path):
    for written in (f"http://host:81{path}", f"host:81{path}"):
        assert str(api_base(written)) == "http://host:81/v1"
    assert str(api_base("https://host/api/openai/")) == "https://host/api/openai"
