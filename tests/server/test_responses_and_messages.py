import json

import anthropic
import openai
import pytest

from tests.text.folders import WEATHER
from tests.text.test_parser import ODD, OSLO, WRITTEN

REPLY = f"<think>Hm.</think>Wait.\n{WRITTEN[0][1]}"
HISTORY = (
    "<s>system\nBe brief.</s><s>user\nOslo?</s><s>assistant\nWait."
    f'<tool_call>{{"name": "weather", "arguments": {OSLO}}}</tool_call>'
    f'<tool_call>{{"name": "weather", "arguments": {ODD}}}</tool_call></s>'
    "<s>tool\nSnow</s><s>tool\nSnow</s><s>assistant\n"
)
RESPONSE = dict(model="", instructions="Be brief.", tools=[{"type": "function", **WEATHER}])
TOOL = {"name": "weather", "input_schema": WEATHER["parameters"]}
MESSAGE = dict(
    model="", max_tokens=500, system=[{"type": "text", "text": "Be brief."}], tools=[TOOL]
)
ASKED = [{"role": "user", "content": "Oslo?"}]


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_round_trip_through_responses(server, streamed):
    server.ranks.say(REPLY)
    if streamed:
        async with server.openai.responses.stream(input="Oslo?", **RESPONSE) as stream:
            events = [event async for event in stream]
            response = await stream.get_final_response()
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert (
            "".join(e.delta for e in events if e.type.endswith(".delta")) == f"Hm.Wait.{OSLO}{ODD}"
        )
    else:
        response = await server.openai.responses.create(input="Oslo?", **RESPONSE)
    thought, _, *calls = response.output
    assert (response.status, thought.content[0].text) == ("completed", "Hm.")
    assert (response.output_text, [call.arguments for call in calls]) == ("Wait.", [OSLO, ODD])
    assert 3 <= response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens

    results = [dict(type="function_call_output", call_id=c.call_id, output="Snow") for c in calls]
    await server.openai.responses.create(input=[*ASKED, *response.output, *results], **RESPONSE)
    assert server.ranks.last_prompt().endswith(HISTORY)


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_round_trip_through_messages(server, streamed):
    server.ranks.say(REPLY)
    if streamed:
        async with server.anthropic.messages.stream(messages=ASKED, **MESSAGE) as stream:
            message = await stream.get_final_message()
    else:
        message = await server.anthropic.messages.create(messages=ASKED, **MESSAGE)
    thought, text, *calls = message.content
    assert (message.stop_reason, thought.thinking, text.text) == ("tool_use", "Hm.", "Wait.")
    assert [call.input for call in calls] == [json.loads(OSLO), json.loads(ODD)]
    assert message.usage.output_tokens == len(server.ranks.script) + 1

    results = [dict(type="tool_result", tool_use_id=call.id, content="Snow") for call in calls]
    history = [*ASKED, dict(role="assistant", content=message.content)]
    history.append(dict(role="user", content=results))
    again = await server.anthropic.messages.create(messages=history, **MESSAGE)
    assert server.ranks.last_prompt().endswith(HISTORY)
    counted = await server.anthropic.messages.count_tokens(
        model="", messages=history, system="Be brief.", tools=[TOOL]
    )
    assert counted.input_tokens == again.usage.input_tokens


async def test_cut_calls_are_marked(server):
    server.ranks.say(WRITTEN[0][1])
    response = await server.openai.responses.create(input="?", max_output_tokens=42, **RESPONSE)
    assert response.status == response.output[-1].status == "incomplete"
    message = await server.anthropic.messages.create(messages=ASKED, **MESSAGE | {"max_tokens": 42})
    assert message.stop_reason == "max_tokens"


async def test_a_prefilled_message_and_its_stop_sequence(server):
    server.ranks.say("two three")
    message = await server.anthropic.messages.create(
        model="",
        max_tokens=50,
        messages=[*ASKED, {"role": "assistant", "content": "one "}],
        stop_sequences=[" th"],
    )
    assert server.ranks.last_prompt().endswith("<s>assistant\none ")
    assert message.content[0].text == "two"
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", " th")


async def test_forced_tools_and_formats_become_grammars(server):
    server.ranks.say(f'[{{"name": "weather", "arguments": {OSLO}}}]')
    named = {"type": "function", "name": "weather"}
    response = await server.openai.responses.create(input="?", tool_choice=named, **RESPONSE)
    message = await server.anthropic.messages.create(
        messages=ASKED, tool_choice={"type": "any"}, **MESSAGE
    )
    assert json.loads(response.output[0].arguments) == message.content[0].input == {"city": "Oslo"}
    wanted = {"type": "json_schema", "schema": WEATHER["parameters"]}
    await server.openai.responses.create(
        model="", input="?", text={"format": wanted | {"name": "a"}}
    )
    await server.anthropic.messages.create(
        messages=ASKED, output_config={"format": wanted}, **MESSAGE
    )
    assert all("city" in submit.sampling.grammar for submit in server.ranks.submits)


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "web_search"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "web_search"),
        ({"tools": [{"type": "local_shell"}]}, "local_shell"),
        ({"include": ["message.output_text.logprobs"]}, "Logprobs"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input_image"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "item_reference"),
    ],
)
async def test_responses_refuses_by_name(server, fields, name):
    with pytest.raises(openai.BadRequestError, match=name):
        await server.openai.responses.create(**{"model": "", "input": "?"} | fields)


async def test_messages_refuses_by_name(server):
    picture = [{"role": "user", "content": [{"type": "image", "source": {}}]}]
    with pytest.raises(anthropic.BadRequestError, match="image") as refusal:
        await server.anthropic.messages.create(messages=picture, **MESSAGE)
    assert refusal.value.body["type"] == "error"
