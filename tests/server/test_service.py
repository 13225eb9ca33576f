import asyncio
import json
import socket
import threading

import anthropic
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from aserve.core.errors import EngineError
from aserve.server.wire import MAX_BODY_BYTES
from tests.llm.scripted import until

HELLO = [{"role": "user", "content": "Hello"}]
LONG = {"prompt": "a", "max_tokens": 1000, "ignore_eos": True}


async def post(server, body, path="/v1/completions", **options):
    data = body if isinstance(body, bytes) else json.dumps(body)
    async with server.http.post(path, data=data, **options) as response:
        await response.read()
    return response


async def get(server, path, **options):
    async with server.http.get(path, **options) as response:
        await response.read()
    return response


async def raw_post(server, body, headers="", sock=None):
    where = {"sock": sock} if sock else {"host": "127.0.0.1", "port": server.port}
    _, writer = await asyncio.open_connection(**where)
    data = json.dumps(body)
    head = f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: {len(data)}\r\n{headers}"
    writer.write(f"{head}\r\n{data}".encode())
    return writer


@pytest.mark.parametrize("stream", [False, True])
async def test_a_client_that_leaves_is_aborted(start, stream):
    server = await start(api_key="secret")
    server.ranks.paused = True
    writer = await raw_post(server, LONG | {"n": 2, "stream": stream}, "X-Api-Key: secret\r\n")
    await until(lambda: len(server.ranks.current.requests) == 2)
    writer.close()
    await until(lambda: not server.ranks.current.requests and not server.engine.open)


async def test_the_excess_gets_429(start):
    server = await start(capacity=8)
    server.ranks.paused = True
    posts = [asyncio.create_task(post(server, {"prompt": "a"})) for _ in range(200)]
    await until(lambda: sum(each.done() for each in posts) == 192)
    assert (await get(server, "/health")).status == 200
    server.ranks.paused = False
    responses = await asyncio.gather(*posts)
    assert sorted(response.status for response in responses) == [200] * 8 + [429] * 192
    assert sum("Retry-After" in response.headers for response in responses) == 192


async def test_a_client_that_stops_reading_holds_little_and_delays_nobody(start):
    server = await start(window=40_000)
    server.ranks.step_seconds = 0.00005
    sock = socket.socket()
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    sock.connect(("127.0.0.1", server.port))
    body = LONG | {"max_tokens": 30_000, "logprobs": 20, "stream": True}  # about 9 MB of events
    writer = await raw_post(server, body, sock=sock)
    writer.transport.pause_reading()
    await until(lambda: server.engine.status()["generated_tokens"] == 30_000)
    assert (await post(server, LONG)).status == 200
    stuck = [task for task in asyncio.all_tasks() if "_handle_request" in repr(task.get_coro())]
    transports = [task.get_coro().cr_frame.f_locals["self"].transport for task in stuck]
    assert [0 < each.get_write_buffer_size() < 1 << 20 for each in transports] == [True]
    writer.close()


@pytest.mark.parametrize(
    "body",
    [
        {"prompt": "word " * 1_000_000},
        {"prompt": "a", "response_format": {"type": "json_object"}},
        {"prompt": [[70]] * 900 + [[-1]]},
    ],
    ids=["long", "grammar", "many"],
)
async def test_slow_preparation_is_kept_off_the_loop(server, monkeypatch, body):
    prepare, entered, release = server.engine.preparer.completions, [], threading.Event()

    def held(*arguments):
        entered.append(threading.current_thread())
        release.wait(10)
        return prepare(*arguments)

    monkeypatch.setattr(server.engine.preparer, "completions", held)
    posting = asyncio.create_task(post(server, body))
    await until(lambda: entered)
    assert (await get(server, "/health")).status == 200 and not posting.done()
    release.set()
    assert (await posting).status < 500 and threading.main_thread() not in entered


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (b" " * (MAX_BODY_BYTES + 1), 413, "limit of 16777216 bytes"),
        (b'{"a":' + b"[" * 70 + b"]" * 70 + b"}", 400, "limit of 64 levels"),
        (b"[" * 100_000, 400, "limit of 64 levels"),
        (b"[" + b"[]," * 500_000, 400, "limit of 400000"),
        (b'{"prompt": "\xff"}', 400, "not valid JSON"),
        (rb'{"prompt": "\ud800"}', 400, "not valid JSON"),
        (b"[]", 400, "JSON object"),
        (b'{"prompt": [1, 320]}', 400, "token id 320"),
        (b'{"prompt": ""}', 400, "empty"),
        (json.dumps({"prompt": ["a"] * 9, "n": 128}).encode(), 400, "limit of 1024"),
    ],
    ids=lambda value: str(value)[:20],
)
@pytest.mark.filterwarnings("ignore:Sending a large body")
async def test_a_bad_body_is_told_why(server, body, status, words):
    response = await post(server, body)
    assert response.status == status
    assert words in (await response.json())["error"]["message"]


async def test_the_key_guards_all_but_health_and_the_page(start):
    server = await start(api_key="secret")
    server.ranks.say("Hi")
    for path in ("/health", "/", "/page.js", "/page.css"):
        assert (await get(server, path)).status == 200
    for path in ("/status", "/metrics", "/v1/models", "/nowhere", "/health/", "/tokenize"):
        for headers in ({}, {"Authorization": "Bearer wrong"}, {"Host": "a/health?"}):
            assert (await get(server, path, headers=headers)).status == 401
    assert (await server.openai.models.list()).data[0].id == "tiny"
    message = await server.anthropic.messages.create(model="", max_tokens=9, messages=HELLO)
    assert message.content[0].text == "Hi"


async def test_cors_only_on_request(start):
    origin = {"Origin": "http://app.test", "Access-Control-Request-Headers": "authorization"}
    allow = "Access-Control-Allow-Origin"
    assert allow not in (await get(await start(), "/health", headers=origin)).headers
    server = await start(allowed_origins="http://other.test, http://app.test/", api_key="secret")
    async with server.http.options("/v1/completions", headers=origin) as response:
        assert (response.status, response.headers[allow]) == (204, "http://app.test")
        assert response.headers["Access-Control-Allow-Headers"] == "authorization"
    assert allow not in (await get(server, "/health", headers={"Origin": "http://x.test"})).headers


async def test_origins_as_a_json_list(start):
    server = await start(allowed_origins='["http://[::1]","http://app.test"]')
    for origin in ("http://[::1]", "http://app.test"):
        response = await get(server, "/health", headers={"Origin": origin})
        assert response.headers["Access-Control-Allow-Origin"] == origin


async def test_a_byte_order_mark_and_whole_numbers_with_a_point(server):
    body = '{"prompt": "a", "max_tokens": 3.0, "n": 2.0, "top_k": 4e1, "seed": 1e300}'
    reply = await (await post(server, body.encode("utf-8-sig"))).json()
    assert reply["usage"]["completion_tokens"] == 6
    assert server.ranks.submits[-1].sampling.top_k == 40


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/responses", "/v1/messages"])
async def test_nulls_within_messages_as_typed_clients_write_them(server, path):
    server.ranks.say("Hi")
    unset = dict.fromkeys(["refusal", "thinking", "name", "input", "arguments", "type", "id"])
    prompts = []
    for nulls in ({}, unset):
        turns = [nulls | {"role": "user", "content": [nulls | {"type": "text", "text": "Hello"}]}]
        assert (await post(server, {"messages": turns, "input": turns}, path)).status == 200
        prompts.append(server.ranks.last_prompt())
    assert prompts[0] == prompts[1] and "Hello" in prompts[0]


async def test_request_ids_in_replies_and_logs(server, caplog):
    caplog.set_level("INFO", "aserve")
    response = await post(server, {"prompt": "a"}, headers={"X-Request-Id": "mine-1"})
    assert response.headers["X-Request-Id"] == "mine-1"
    assert (await response.json())["id"] == "cmpl-mine-1" and "mine-1" in caplog.text
    response = await post(server, {}, headers={"X-Request-Id": '"<odd>'})
    assert response.headers["X-Request-Id"].isalnum()


async def test_tokenize_and_back(server):
    tokens = await (await post(server, {"messages": HELLO}, "/tokenize")).json()
    assert (tokens["count"], tokens["max_model_len"]) == (len(tokens["tokens"]), 1024)
    text = await (await post(server, {"tokens": tokens["tokens"]}, "/detokenize")).json()
    assert text == {"prompt": "<s>user\nHello</s><s>assistant\n"}
    assert (await (await post(server, {"prompt": "a" * 5000}, "/tokenize")).json())["count"] == 5000
    assert (await post(server, {"tokens": [-1]}, "/detokenize")).status == 400


async def test_metrics(server):
    await post(server, {"prompt": "abc", "max_tokens": 5, "ignore_eos": True})
    await post(server, {})
    families = text_string_to_metric_families(await (await get(server, "/metrics")).text())
    values = {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}
    expected = {
        ("aserve_prompt_tokens_total",): 3,
        ("aserve_generated_tokens_total",): 5,
        ("aserve_requests_total", "length"): 1,
        ("aserve_refusals_total", "400"): 1,
        ("aserve_first_token_seconds_count",): 1,
        ("aserve_rank_busy_ratio", "0"): 0,
    }
    assert values.items() >= expected.items()


async def test_a_restart_shows_in_health_and_status_and_loses_nothing(server):
    body = LONG | {"max_tokens": 200, "seed": 1}
    expected = (await (await post(server, body)).json())["choices"]
    interrupted = asyncio.create_task(post(server, body))
    await until(lambda: server.engine.status()["generated_tokens"] > 220)
    server.ranks.may_start.clear()
    server.ranks.current.kill()
    await until(lambda: server.engine.state == "restarting")
    latecomer = asyncio.create_task(post(server, body))
    await until(lambda: server.engine.status()["waiting"] == 2)
    assert (await get(server, "/health")).status == 503
    server.ranks.may_start.set()
    for response in await asyncio.gather(interrupted, latecomer):
        assert (await response.json())["choices"] == expected
    assert (await (await get(server, "/status")).json())["restarts"] == 1
    assert (await get(server, "/health")).status == 200


async def test_giving_up_tells_every_client_and_ends_the_server(server):
    server.ranks.paused = True
    chat = await server.openai.chat.completions.create(model="", messages=HELLO, stream=True)
    response = await server.openai.responses.create(model="", input="a", stream=True)
    message = await server.anthropic.messages.create(
        model="", max_tokens=9, messages=HELLO, stream=True
    )
    whole = asyncio.create_task(post(server, LONG))
    await until(lambda: len(server.engine.open) == 4)
    server.ranks.failing_starts = 100
    server.ranks.current.kill()
    for stream, error in ((chat, openai.APIError), (message, anthropic.APIError)):
        with pytest.raises(error, match="no longer be served"):
            [event async for event in stream]
    assert [event async for event in response][-1].type == "response.failed"
    assert (await whole).status == 500
    with pytest.raises(EngineError, match="8 times"):
        await server.task


@pytest.mark.parametrize(("deadline", "status"), [(30, 200), (0.3, 500)])
async def test_draining(start, deadline, status):
    server = await start(drain_timeout=deadline)
    server.ranks.paused = True
    open_request = asyncio.create_task(post(server, {"prompt": "a"}))
    await until(lambda: server.engine.open)
    server.stopping.set_result(None)
    if status == 200:
        assert (await post(server, {"prompt": "a"})).status == 503
        assert (await get(server, "/health")).status == 503
        server.ranks.paused = False
    assert (await open_request).status == status
    await server.task


async def test_one_replica_keeps_the_server_healthy_and_the_metrics_name_the_other(start):
    server = await start(dp=2)
    server.ranks.may_start.clear()
    server.ranks.replicas[1].kill()
    await until(lambda: server.engine.status()["restarts"])
    assert (await server.http.get("/health")).status == 200
    reply = await post(server, {"prompt": "a", "max_tokens": 3, "n": 4})
    assert len((await reply.json())["choices"]) == 4
    metrics = await (await server.http.get("/metrics")).text()
    assert 'ready{group="0"} 1.0' in metrics and 'ready{group="1"} 0.0' in metrics
    assert 'rank_busy_seconds_total{rank="1"}' in metrics
