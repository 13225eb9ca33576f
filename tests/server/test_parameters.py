"""What vLLM's extra parameters do, beyond having some effect."""

import anthropic
import openai
import pytest

from tests.server.test_completions import HELLO, both_ways, events
from tests.server.test_fields import add_bos

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")


async def complete(server, **body):
    async with server.http.post("/v1/completions", json={"prompt": "abc"} | body) as response:
        return await response.json()


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({}, "ab.c"),
        ({"skip_special_tokens": False}, "a<s>b.c"),
        ({"stop": ".", "include_stop_str_in_output": True}, "ab."),
        ({"skip_special_tokens": False, "include_stop_str_in_output": True}, "a<s>b.c</s>"),
    ],
)
async def test_special_tokens_and_stop_strings_in_the_text(server, fields, text):
    server.ranks.say("a<s>b.c")
    assert (await complete(server, **fields))["choices"][0]["text"] == text
    for choice in await both_ways(server, extra_body=fields):
        assert choice.message.content == text


async def test_token_ids_come_with_the_text_also_where_they_have_none(server):
    server.ranks.say("é<s>b")
    reply, asked = [*server.ranks.script, 2], dict(**HELLO, prompt="abc", return_token_ids=True)
    for path in ("/v1/completions", "/v1/chat/completions"):
        async with server.http.post(path, json=asked) as response:
            whole = [await response.json()]
        for chunks in (whole, await events(server, path, **asked)):
            choices, submit = [chunk["choices"][0] for chunk in chunks], server.ranks.submits[-1]
            assert [id for choice in choices for id in choice.get("token_ids", [])] == reply
            holders = [each for each in chunks + choices if "prompt_token_ids" in each]
            assert [h["prompt_token_ids"] for h in holders] == [
                submit.tokens[: submit.prompt_length]
            ]
    (choice,) = (await complete(server, logprobs=0, return_tokens_as_token_ids=True))["choices"]
    assert choice["logprobs"]["tokens"] == [f"token_id:{id}" for id in reply]


@pytest.mark.parametrize(
    ("prompt", "fields", "kept"),
    [
        ([70, 71, 72], {"truncate_prompt_tokens": 2}, "ef"),
        ("abcdef", {"truncate_prompt_tokens": 3}, "<unk>ef"),
        ("abcdef", {"truncate_prompt_tokens": 3, "add_special_tokens": False}, "def"),
        ("abcdef", {"truncate_prompt_tokens": 3, "truncation_side": "right"}, "<unk>ab"),
        ("ab", {"truncate_prompt_tokens": 10**9}, "<unk>ab"),
        ("a" * 10**6 + "z", {"truncate_prompt_tokens": -1}, "<unk>" + "a" * 1006 + "z"),
        ("<s>" * 900 + "z", {"truncate_prompt_tokens": 500}, "<unk>" + "<s>" * 498 + "z"),
    ],
    ids=lambda value: str(value)[:12],
)
async def test_truncation_keeps_one_end_and_the_bos(start, prompt, fields, kept):
    server = await start(alter=add_bos)
    reply = await complete(server, prompt=prompt, echo=True, **fields)
    assert server.ranks.last_prompt() == kept and reply["choices"][0]["text"].startswith(kept)


async def test_restrictions_and_the_salt_reach_the_ranks(server):
    await complete(server, bad_words=["de"], allowed_token_ids=[70, 72], cache_salt="a", n=2)
    for sampling in (submit.sampling for submit in server.ranks.submits):
        assert set(map(server.ranks.tokenizer.decode, map(list, sampling.bad_words))) == {
            "de",
            " de",
        }
        assert (sampling.allowed_token_ids, sampling.cache_salt) == ((70, 72), "a")


async def test_the_prompts_of_a_request_share_its_lists_and_keep_their_own_room(server):
    await complete(server, prompt=["a", "b" * 1020], allowed_token_ids=[70, 72], max_tokens=5)
    first, second = (submit.sampling for submit in server.ranks.submits)
    assert first.allowed_token_ids is second.allowed_token_ids and first.seed != second.seed
    assert (first.max_tokens, second.max_tokens) == (5, 4)


@pytest.mark.parametrize(
    "fields",
    [
        {"allowed_token_ids": [320]},
        {"allowed_token_ids": [319]},  # a row of the embedding that the tokenizer lacks
        {"allowed_token_ids": [70], "bad_words": ["d"]},
        {"allowed_token_ids": [2], "min_tokens": 1},
        {"allowed_token_ids": [70], "guided_regex": "a"},
    ],
)
async def test_restrictions_that_could_leave_no_token_are_refused(server, fields):
    assert (await complete(server, **fields))["error"]["param"] == "allowed_token_ids"


async def test_a_checkpoint_that_does_not_sample_is_greedy_unless_asked(start):
    server = await start(generation={"do_sample": False, "temperature": 0.6})
    await complete(server)
    await complete(server, temperature=0.8)
    assert [submit.sampling.temperature for submit in server.ranks.submits] == [0, 0.8]


@pytest.mark.parametrize("length", [5000, 500_000])
async def test_a_long_prompt_is_refused_in_the_words_that_clients_match(server, length):
    asked = dict(model="", messages=[{"role": "user", "content": "a" * length}])
    words = "This model's maximum context length is 1024 tokens"
    with pytest.raises(openai.BadRequestError, match=words):
        await server.openai.chat.completions.create(**asked)
    with pytest.raises(openai.BadRequestError, match=words):
        await server.openai.responses.create(model="", input=asked["messages"])
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > 1023 "):
        await server.anthropic.messages.create(max_tokens=9, **asked)


async def test_models_and_usage_fit_the_clients_types(server):
    (model,) = [each async for each in server.anthropic.models.list()]
    assert model == await server.anthropic.models.retrieve("any")
    assert (model.display_name, model.max_input_tokens) == ("tiny", 1024)
    server.ranks.say("<think>Hmm.</think>Yes, it is.")
    usage = (await server.openai.chat.completions.create(**HELLO)).usage
    assert 4 <= usage.completion_tokens_details.reasoning_tokens <= 6


async def test_running_usage(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = await events(server, "/v1/completions", prompt="a", seed=1, stream_options=options)
    counts = [chunk["usage"]["completion_tokens"] for chunk in chunks]
    assert counts == sorted(counts) and counts[0] >= 1 and counts[-1] == counts[-2]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": 3}]}]},
         "messages[0].content[0].text"),
        ({"messages": [{"content": "a"}]}, "messages[0]"),
        ({"tools": [{"type": "function", "function": {"name": "a b"}}]}, "tools[0].function.name"),
        ({"response_format": {"type": "regex", "regex": 3}}, "response_format.regex"),
        ({"stop": ["a", 1]}, "stop[1]"),
        ({"temperature": "1"}, "temperature"),
    ],
)  # fmt: skip
async def test_a_fault_is_named_by_its_place_in_the_body(server, fields, param):
    async with server.http.post("/v1/chat/completions", json=HELLO | fields) as response:
        error = (await response.json())["error"]
    assert error["param"] == param and error["message"].startswith(f"Invalid {param}: ")


CALL = {"name": "look", "arguments": '{"for": "cats"}'}
CALLS = [{"id": "1", "function": CALL}]


@pytest.mark.parametrize(
    ("written", "clean"),
    [
        ({"tool_calls": CALLS, "function_call": CALL}, {"tool_calls": CALLS}),
        ({"content": "a", "function_call": {"name": "", "arguments": ""}}, {"content": "a"}),
        ({"content": "a", "function_call": {}, "is_error": None}, {"content": "a"}),
        ({"content": None, "refusal": "I cannot."}, {"content": "I cannot."}),
    ],
)
async def test_an_assistant_turn_as_clients_write_it(server, written, clean):
    prompts = []
    for turn, more in (written, dict(reasoning_effort="", max_tokens=-1)), (clean, {}):
        messages = [*HELLO["messages"], {"role": "assistant", **turn}, *HELLO["messages"]]
        body = dict(messages=messages, max_completion_tokens=5, **more)
        async with server.http.post("/v1/chat/completions", json=body) as response:
            assert response.status == 200, await response.text()
        prompts.append(server.ranks.last_prompt())
    assert prompts[0] == prompts[1] and server.ranks.submits[0].sampling.max_tokens == 5


async def test_a_required_call_among_no_tools_is_refused(server):
    body = dict(input="a", tool_choice=dict(type="allowed_tools", mode="required", tools=[]))
    async with server.http.post("/v1/responses", json=body) as response:
        assert response.status == 400 and "allows no tool" in await response.text()
