import json

import openai
import pytest

from tests.text.folders import TOOLS
from tests.text.test_parser import ODD, OSLO, WRITTEN

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on completions
HELLO = dict(model="any name", messages=[{"role": "user", "content": "Hello"}])


async def events(server, path, **body):
    async with server.http.post(path, json=body | {"stream": True}) as response:
        lines = (await response.text()).split("\n\n")
    assert lines[-2:] == ["data: [DONE]", ""]
    return [json.loads(line.removeprefix("data: ")) for line in lines[:-2]]


async def both_ways(server, **request):
    """A chat's choice, unstreamed and as the client's helper gathers it from a stream."""
    whole = await server.openai.chat.completions.create(**HELLO, **request)
    async with server.openai.chat.completions.stream(**HELLO, **request) as stream:
        await stream.until_done()
    return whole.choices[0], stream.current_completion_snapshot.choices[0]


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions"])
async def test_usage_comes_once_in_a_chunk_of_its_own(server, path):
    server.ranks.say("Hi 🦜")
    *chunks, last = await events(
        server, path, **HELLO, prompt="abc", n=2, stream_options={"include_usage": True}
    )
    assert not any("usage" in chunk for chunk in chunks)
    assert last["choices"] == []
    assert last["usage"]["completion_tokens"] == 2 * 8
    assert last["usage"]["prompt_tokens"] == server.ranks.submits[0].prompt_length
    assert "\ufffd" not in json.dumps(chunks, ensure_ascii=False)


async def test_lists_of_prompts_and_choices(server):
    reply = await server.openai.completions.create(
        model="", prompt=[[70, 71], [72]], n=2, echo=True, seed=7, extra_body={"ignore_eos": True}
    )
    assert [choice.index for choice in reply.choices] == [0, 1, 2, 3]
    assert [choice.text[0] for choice in reply.choices] == ["d", "d", "f", "f"]
    assert reply.choices[0].text != reply.choices[1].text
    assert (reply.model, reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
        "tiny",
        3,
        64,
    )


@pytest.mark.parametrize("max_tokens", [0, 1])
async def test_echo_scores_the_prompt(server, max_tokens):
    server.ranks.say("xyz")
    body = dict(prompt="abc", echo=True, logprobs=1, max_tokens=max_tokens)
    async with server.http.post("/v1/completions", json=body) as response:
        [choice] = (await response.json())["choices"]
    assert choice == (await events(server, "/v1/completions", **body))[0]["choices"][0]
    count = 3 + max_tokens
    assert (choice["text"], choice["finish_reason"]) == ("abcx"[:count], "length")
    assert choice["logprobs"] == {
        "tokens": ["a", "b", "c", "x"][:count],
        "token_logprobs": [None, -2.0, -2.0, -1.0][:count],
        "top_logprobs": [None, {"!": -0.5, "b": -2.0}, {"!": -0.5, "c": -2.0}, {"x": -1.0}][:count],
        "text_offset": [0, 1, 2, 3][:count],
    }


async def test_chat_logprobs(server):
    server.ranks.say("aé")
    for choice in await both_ways(server, logprobs=True, top_logprobs=2):
        entries = choice.logprobs.content
        assert bytes(byte for entry in entries for byte in entry.bytes).decode() == "aé</s>"
        assert all(len(entry.top_logprobs) == 2 for entry in entries)


async def test_a_stop_string_over_several_tokens(server):
    server.ranks.say("one two three three four five")
    for choice in await both_ways(server, stop=["three four"]):
        assert (choice.message.content, choice.finish_reason) == ("one two three ", "stop")
    assert not server.ranks.current.requests


async def test_held_text_is_given_when_the_reply_ends(server):
    server.ranks.say("one two three")
    for choice in await both_ways(server, stop="three four"):
        assert choice.message.content == "one two three"


async def test_a_huge_max_tokens_is_a_ceiling(start):
    server = await start(window=128)
    reply = await server.openai.completions.create(
        model="", prompt="a" * 100, max_tokens=65535, extra_body={"ignore_eos": True}
    )
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (128, "length")


async def test_a_long_prompt_is_refused_with_both_numbers(server):
    with pytest.raises(openai.BadRequestError, match=r"5000 tokens.* 1024 tokens") as refusal:
        await server.openai.completions.create(model="", prompt="a" * 5000)
    assert refusal.value.code == "context_length_exceeded"


async def test_the_checkpoints_defaults_and_end_tokens(start):
    server = await start(generation={"temperature": 0.6, "top_k": 20.0, "eos_token_id": [1, 106]})
    server.ranks.script = [70, 106, 71]
    reply = await server.openai.chat.completions.create(**HELLO)
    await server.openai.chat.completions.create(**HELLO, temperature=0)
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("d", "stop")
    silent, explicit = (submit.sampling for submit in server.ranks.submits)
    assert (silent.temperature, silent.top_k, explicit.temperature) == (0.6, 20, 0)
    assert silent.stop_token_ids == (1, 2, 106)


async def test_a_seed_gives_one_text_on_every_route(server):
    async def texts(seed):
        extra = {"seed": seed, "ignore_eos": True}
        common = dict(model="", extra_body=extra)
        plain = await server.openai.completions.create(prompt="a", **common)
        common["messages"] = HELLO["messages"]
        chat = await server.openai.chat.completions.create(max_completion_tokens=16, **common)
        message = await server.anthropic.messages.create(max_tokens=16, **common)
        del common["messages"]
        response = await server.openai.responses.create(input="a", max_output_tokens=16, **common)
        content = chat.choices[0].message.content
        return {plain.choices[0].text, content, message.content[0].text, response.output_text}

    assert len(seven := await texts(7)) == 1
    assert seven == await texts(7) != await texts(8)


@pytest.mark.parametrize(("dialect", "text"), WRITTEN)
async def test_parallel_calls_in_each_dialect(start, dialect, text):
    server = await start(dialect)
    server.ranks.say(text)
    for choice in await both_ways(server, tools=[strict(TOOLS[0])]):
        calls = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content or None) == ("tool_calls", None)
        assert [(call.function.name, call.function.arguments) for call in calls] == [
            ("weather", OSLO),
            ("weather", ODD),
        ]
        assert calls[0].id != calls[1].id


def strict(tool):
    return tool | {"function": tool["function"] | {"strict": True}}


async def test_each_call_delta_has_its_index(server):
    server.ranks.say(WRITTEN[0][1])
    chunks = await events(server, "/v1/chat/completions", **HELLO, tools=TOOLS)
    deltas = [call for c in chunks for call in c["choices"][0]["delta"].get("tool_calls", [])]
    indexes = [delta["index"] for delta in deltas]
    assert indexes == sorted(indexes) and set(indexes) == {0, 1} and len(deltas) > 4
    openings = [deltas[indexes.index(index)] for index in (0, 1)]
    assert openings == [delta for delta in deltas if "id" in delta]
    assert all(delta["function"]["name"] == "weather" for delta in openings)


async def test_a_cut_call_ends_with_length(server):
    server.ranks.say(WRITTEN[0][1])
    request = dict(**HELLO, tools=TOOLS, max_tokens=42)
    whole = await server.openai.chat.completions.create(**request)
    chunks = await events(server, "/v1/chat/completions", **request)
    assert whole.choices[0].message.tool_calls[0].function.arguments == '{"city"'
    assert whole.choices[0].finish_reason == chunks[-1]["choices"][0]["finish_reason"] == "length"


async def test_reasoning_is_split_off_unless_switched_off(server):
    server.ranks.say("<think>\nHm.\n</think>\n\nYes.")
    for choice in await both_ways(server):
        assert (choice.message.reasoning_content, choice.message.content) == ("Hm.", "Yes.")
    server.ranks.say("Yes.")
    off = {"chat_template_kwargs": {"enable_thinking": False}}
    for choice in await both_ways(server, extra_body=off):
        assert choice.message.content == "Yes." and "reasoning" not in choice.message.model_extra
    assert server.ranks.last_prompt().endswith("<think></think>")


async def test_vllms_spellings_of_a_format(server):
    server.ranks.say("b")
    for extra in ({"guided_choice": ["a", "b"]}, {"structured_outputs": {"regex": "a|b"}}):
        await server.openai.chat.completions.create(**HELLO, extra_body=extra)
        assert server.ranks.submits[-1].sampling.grammar
    for schema in ({"const": None}, '{"const": null}'):
        await server.openai.chat.completions.create(**HELLO, extra_body={"guided_json": schema})
    assert server.ranks.submits[-1].sampling.grammar == server.ranks.submits[-2].sampling.grammar


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"logit_bias": {"9999999": 5}}, "logit_bias"),
        ({"logit_bias": {str(id): 1 for id in range(2000)}}, "logit_bias"),
        ({"stop_token_ids": [-1]}, "stop_token_ids"),
        ({"n": 100_000_000}, "n"),
        ({"temperature": -1}, "temperature"),
        ({"stop": ["x"] * 65}, "stop"),
        ({"min_tokens": 9, "max_tokens": 2}, "min_tokens"),
        ({"messages": []}, "messages"),
        ({"messages": None}, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages"),
        ({"chat_template": "{{ 1 }}"}, "chat_template"),
        ({"tools": [{"type": "web_search"}]}, "tools"),
        ({"max_tokens": 2.5}, "max_tokens"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "no"}}}},
            "response_format",
        ),
    ],
)
async def test_a_refusal_has_openais_shape_and_reaches_no_rank(server, fields, param):
    async with server.http.post("/v1/chat/completions", json=HELLO | fields) as response:
        error = (await response.json())["error"]
    assert (response.status, error["param"]) == (400, param)
    assert error.keys() == {"message", "type", "param", "code"}
    assert not server.ranks.submits


async def test_nulls_and_unknown_fields_are_harmless(server):
    server.ranks.say("Hi")
    extra = {"stop": None, "tools": None, "logprobs": None, "user": "me", "novelty": {"a": 1}}
    reply = await server.openai.chat.completions.create(**HELLO, extra_body=extra)
    assert reply.choices[0].message.content == "Hi"
