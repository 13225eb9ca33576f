"""What agents send beyond plain functions: other tools and blocks, and stored responses."""

import json

import anthropic
import openai
import pytest

from aserve.server import response_store
from tests.server.test_responses_and_messages import ASKED, HISTORY, MESSAGE, REPLY, RESPONSE, TOOL
from tests.text.folders import WEATHER

PATCH = 'one\n"two"'
FUNCTION = {"type": "function", **WEATHER}
CODEX_TOOLS = [
    {"type": "custom", "name": "patch", "description": "Edit."},
    {"type": "namespace", "name": "mcp__met__", "description": "Forecasts.", "tools": [FUNCTION]},
    {"type": "web_search"},
]


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


async def respond(server, streamed, **request):
    if not streamed:
        return await server.openai.responses.create(**request)
    stream = await server.openai.responses.create(stream=True, **request)
    *events, last = [event async for event in stream]
    done = [event.item for event in events if event.type == "response.output_item.done"]
    deltas = [e.delta for e in events if e.type == "response.custom_tool_call_input.delta"]
    assert done == last.response.output
    assert "".join(deltas) == "".join(i.input for i in done if i.type == "custom_tool_call")
    return last.response


@pytest.mark.parametrize("streamed", [False, True])
async def test_custom_and_namespaced_calls_come_back_in_their_shapes(server, streamed, caplog):
    caplog.set_level("INFO", "aserve")
    said = call("patch", input=PATCH) + call("mcp__met__weather", city="Oslo")
    server.ranks.say(said)
    response = await respond(server, streamed, model="", input="?", tools=CODEX_TOOLS)
    prompt = server.ranks.last_prompt()
    assert "Forecasts." in prompt and "web_search" not in prompt and "web_search" in caplog.text
    patch, weather = response.output
    assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "patch", PATCH)
    assert (weather.type, weather.namespace, weather.name) == (
        "function_call",
        "mcp__met__",
        "weather",
    )

    results = [
        dict(type=f"{item.type}_output", call_id=item.call_id, output="Done")
        for item in response.output
    ]
    history = [*ASKED, *response.output, *results]
    await server.openai.responses.create(model="", input=history, tools=CODEX_TOOLS)
    assert server.ranks.last_prompt().endswith(
        said + "</s>" + "<s>tool\nDone</s>" * 2 + "<s>assistant\n"
    )


async def test_a_custom_tool_in_a_chat(server):
    server.ranks.say(call("patch", input=PATCH))
    asked = dict(model="", messages=ASKED, tools=[{"type": "custom", "custom": {"name": "patch"}}])
    message = (await server.openai.chat.completions.create(**asked)).choices[0].message
    (made,) = message.tool_calls
    assert (made.type, made.custom.input) == ("custom", PATCH)
    async with server.http.post("/v1/chat/completions", json=asked | {"stream": True}) as response:
        chunks = [json.loads(e[6:]) for e in (await response.text()).split("\n\n")[:-2]]
    calls = [c for chunk in chunks for c in chunk["choices"][0]["delta"].get("tool_calls", [])]
    assert [c["custom"] for c in calls] == [{"name": "patch", "input": ""}, {"input": PATCH}]
    asked["messages"] = [*ASKED, message, dict(role="tool", tool_call_id=made.id, content="Done")]
    await server.openai.chat.completions.create(**asked)
    assert call("patch", input=PATCH) in server.ranks.last_prompt()


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "weather", "namespace": "mcp__met__"},
        {"type": "allowed_tools", "mode": "required", "tools": CODEX_TOOLS[1:]},
    ],
)
async def test_a_choice_within_a_namespace(server, choice):
    server.ranks.say("")
    body = dict(input="?", tools=CODEX_TOOLS, tool_choice=choice)
    async with server.http.post("/v1/responses", json=body) as response:
        assert response.status == 200
    grammar = server.ranks.submits[-1].sampling.grammar
    assert "mcp__met__weather" in grammar and "patch" not in grammar


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_stored_response_is_continued_as_if_it_were_sent_again(server, streamed):
    server.ranks.say(REPLY)
    first = await respond(server, streamed, input="Oslo?", **RESPONSE)
    assert await server.openai.responses.retrieve(first.id) == first
    results = [
        dict(type="function_call_output", call_id=c.call_id, output="Snow")
        for c in first.output[2:]
    ]
    server.ranks.say("Cold.")
    second = await respond(
        server, streamed, input=results, previous_response_id=first.id, **RESPONSE
    )
    assert server.ranks.last_prompt().endswith(HISTORY) and second.previous_response_id == first.id

    await server.openai.responses.delete(first.id)
    await server.openai.responses.create(model="", input="And?", previous_response_id=second.id)
    prompt = server.ranks.last_prompt()
    assert "Oslo?" in prompt and "Cold." in prompt and "Be brief." not in prompt
    with pytest.raises(openai.NotFoundError):
        await server.openai.responses.retrieve(first.id)


async def test_a_request_id_neither_finds_nor_replaces_a_stored_response(server):
    server.ranks.say("Hi")

    def create(input, **fields):
        headers = {"X-Request-Id": "same"}
        return server.openai.responses.create(
            model="", input=input, extra_headers=headers, **fields
        )

    mine, theirs, unstored = (
        await create("mine"),
        await create("theirs"),
        await create("", store=False),
    )
    assert "same" in mine.id and mine.id != theirs.id
    await create("?", previous_response_id=mine.id)
    assert "mine" in server.ranks.last_prompt() and "theirs" not in server.ranks.last_prompt()
    for guess in ("resp_same", "same", unstored.id, mine.output[0].id):
        with pytest.raises(openai.BadRequestError) as refusal:
            await create("?", previous_response_id=guess)
        assert refusal.value.code == "previous_response_not_found"


def test_the_store_drops_what_was_least_recently_used(monkeypatch):
    entry = response_store.StoredResponse(b"a" * 1000, b"b" * 1000)
    monkeypatch.setattr(response_store, "MAX_STORED_BYTES", 3 * entry.size)
    store = response_store.ResponseStore()
    for id in "abcde":
        store.put(id, entry)
        store.get("a")
    assert [id for id in "abcde" if store.get(id)] == ["a", "d", "e"]
    assert store.pop("a") and store.size == 2 * entry.size


async def test_instructions_and_a_developer_item_both_reach_the_prompt(server):
    server.ranks.say("")
    items = [{"role": "developer", "content": "Be kind."}, *ASKED]
    await server.openai.responses.create(input=items, **RESPONSE)
    assert "Be brief." in server.ranks.last_prompt() and "Be kind." in server.ranks.last_prompt()


async def prompt_of(server, **request):
    server.ranks.say("")
    await server.anthropic.messages.create(**MESSAGE | {"messages": ASKED} | request)
    return server.ranks.last_prompt()


def after_a_call(**result):
    use = {"type": "tool_use", "id": "a", "name": "weather", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": "No"} | result
    return [*ASKED, {"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]


async def test_the_billing_header_is_left_out(server):
    header = "x-anthropic-billing-header: cc_version=2.1; cch=1f3a;"
    blocks = [{"type": "text", "text": text} for text in (header, "Be brief.")]
    for system in (blocks, f"{header}\nBe brief."):
        assert await prompt_of(server, system=system) == await prompt_of(server)


async def test_consecutive_turns_of_one_role_are_joined(server):
    def turn(role, *texts):
        return {"role": role, "content": [{"type": "text", "text": text} for text in texts]}

    apart = [{"role": "user", "content": "A"}, turn("user", "B"), turn("assistant", "C")]
    apart += [turn("assistant", "D"), turn("user", "E")]
    joined = [turn("user", "A", "B"), turn("assistant", "C", "D"), turn("user", "E")]
    prompt = await prompt_of(server, messages=apart)
    assert prompt == await prompt_of(server, messages=joined) and "<s>user\nA\nB</s>" in prompt


@pytest.mark.parametrize("variable", ["thinking", "enable_thinking"])
async def test_thinking_reaches_the_template_under_either_name(start, variable):
    server = await start(f"{{{{ {variable} }}}}:{{{{ messages[-1].content }}}}")
    for kind, word in [("enabled", "True"), ("adaptive", "True"), ("disabled", "False")]:
        prompt = await prompt_of(server, thinking={"type": kind, "budget_tokens": 1024})
        assert prompt.startswith(f"{word}:")


async def test_the_model_can_tell_that_a_tool_failed(server):
    failed = await prompt_of(server, messages=after_a_call(is_error=True))
    assert "error" in failed.lower()
    assert "error" not in (await prompt_of(server, messages=after_a_call())).lower()


async def test_documents_search_results_and_tool_references_are_read(server):
    def text(words):
        return [{"type": "text", "text": words}]

    blocks = [
        {
            "type": "document",
            "source": {"type": "text", "data": "W1"},
            "title": "W2",
            "context": "W3",
        },
        {"type": "document", "source": {"type": "content", "content": text("W4")}},
        {"type": "search_result", "source": "W5", "title": "W6", "content": text("W7")},
        {"type": "tool_reference", "tool_name": "W8"},
    ]
    for messages in ([{"role": "user", "content": blocks}], after_a_call(content=blocks)):
        prompt = await prompt_of(server, messages=messages)
        assert all(f"W{n}" in prompt for n in range(1, 9))
    pdf = {"type": "document", "source": {"type": "base64", "data": "AAAA"}}
    with pytest.raises(anthropic.BadRequestError, match="document with a base64 source"):
        await prompt_of(server, messages=[{"role": "user", "content": [pdf]}])


async def test_anthropics_hosted_tools_are_left_out_unless_forced(server):
    tools = [TOOL, {"type": "web_search_20250305", "name": "web_search"}]
    assert await prompt_of(server, tools=tools) == await prompt_of(server)
    with pytest.raises(anthropic.BadRequestError, match="web_search_20250305"):
        await prompt_of(server, tools=tools, tool_choice={"type": "tool", "name": "web_search"})


async def test_arguments_that_were_cut_short_are_not_lost(server):
    server.ranks.say(call("weather", city="Oslo"))
    cut = {"max_tokens": len(server.ranks.script) - 5}
    message = await server.anthropic.messages.create(messages=ASKED, **MESSAGE | cut)
    assert message.content[0].input == {"INVALID_JSON": '{"city": "Osl'}
