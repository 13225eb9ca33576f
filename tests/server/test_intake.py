"""A body that is slow to prepare, or huge, holds up no request of another kind."""

import asyncio
import json
import threading

import pytest

from aserve.server import intake
from tests.llm.scripted import until
from tests.server.test_admission import held, statuses
from tests.server.test_service import HELLO, post
from tests.text.folders import TOOLS, WEATHER

pytestmark = pytest.mark.filterwarnings("ignore:Sending a large body")
SCHEMA = {"type": "json_schema", "name": "a", "schema": WEATHER["parameters"]}
ANTHROPIC_TOOLS = [{"name": "weather", "input_schema": WEATHER["parameters"]}]
SLOW = {"messages": HELLO, "input": "Hi", "max_tokens": 1, "seed": 7}
HUGE = SLOW | {"padding": "a" * (3 << 20)}


@pytest.fixture
def release(server, monkeypatch):
    """Preparing a request with the seed of `SLOW` blocks until this event is set."""
    prepare, release = server.engine.preparer.chat, threading.Event()
    release.blocked = []

    def blocking(chat, params):
        if params.seed == SLOW["seed"]:
            release.blocked.append(params)
            release.wait(30)
        return prepare(chat, params)

    monkeypatch.setattr(server.engine.preparer, "chat", blocking)
    yield release
    release.set()


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/v1/chat/completions", {"guided_regex": "a"}),
        ("/v1/chat/completions", {"tools": TOOLS, "tool_choice": "required"}),
        ("/v1/chat/completions", HUGE),
        ("/v1/responses", {"text": {"format": SCHEMA}}),
        ("/v1/responses", {"tools": [{"type": "function", **WEATHER}], "tool_choice": "required"}),
        ("/v1/messages", {"output_config": {"format": SCHEMA}}),
        ("/v1/messages", {"tools": ANTHROPIC_TOOLS, "tool_choice": {"type": "any"}}),
    ],
)
async def test_an_agents_request_passes_a_queue_of_slow_ones(server, release, path, fields):
    slow = [asyncio.create_task(post(server, SLOW | fields, path)) for _ in range(10)]
    await until(lambda: len(release.blocked) >= (1 if fields is HUGE else 4))
    usual = {"messages": HELLO, "tools": TOOLS, "max_tokens": 1}
    assert (await post(server, usual, "/v1/chat/completions")).status == 200
    assert not any(task.done() for task in slow)
    release.set()
    assert {response.status for response in await asyncio.gather(*slow)} == {200}


async def test_huge_bodies_that_wait_are_bounded(server, release, monkeypatch):
    monkeypatch.setattr(intake, "MAX_HELD_BYTES", 4 << 20)
    first = asyncio.create_task(post(server, HUGE, "/v1/chat/completions"))
    await until(lambda: release.blocked)
    refused = await post(server, HUGE, "/v1/chat/completions")
    assert (refused.status, refused.headers["Retry-After"]) == (429, "1")
    assert (await post(server, {"prompt": "a", "padding": "a" * (3 << 19)})).status == 200
    release.set()
    assert (await first).status == (await post(server, HUGE, "/v1/chat/completions")).status == 200


async def test_a_body_of_very_many_values_waits_for_an_idle_server(server):
    many = {"input": "a", "max_output_tokens": 1, "metadata": {"a": [[0] * 1000] * 200}}
    ids = {"prompt": [[70] * 1000] * 21, "allowed_token_ids": [70] * 250_000, "max_tokens": 1}
    neighbour = await held(server, {})
    refused = await post(server, many, "/v1/responses")
    assert refused.status == 429 and "limit is 200000" in await refused.text()
    assert await statuses(server, neighbour, await held(server, ids)) == [200, 200]
    assert (await post(server, many, "/v1/responses")).status == 200


@pytest.mark.parametrize(
    ("path", "name"), [("/v1/responses", "input"), ("/v1/messages", "messages")]
)
async def test_too_many_messages_are_refused_before_they_are_read(server, path, name):
    error = (await (await post(server, {name: [*HELLO * 10_001, 3]}, path)).json())["error"]
    assert error["param"] == name and "10000" in error["message"]


async def test_a_compressed_body_is_held_to_the_limit(server):
    for size, status in [(1000, 200), (1 << 20, 200), (17 << 20, 413)]:
        data = json.dumps({"prompt": "a", "padding": "a" * size}).encode()
        assert (await post(server, data, compress="gzip")).status == status
