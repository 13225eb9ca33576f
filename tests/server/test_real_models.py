"""Tool calls and formats from real models, through the official clients."""

import asyncio
import json
import os

import anthropic
import jsonschema
import openai
import pytest

from aserve import LLM
from tests.cli.processes import serving
from tests.text.folders import WEATHER

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SLOW = bool(os.environ.get("ASERVE_TEST_SLOW"))
ASKED = [{"role": "user", "content": "What is the weather in Oslo?"}]
RESULT = '{"city": "Oslo", "celsius": 17}'


def record(**properties):
    required = list(properties)
    return dict(type="object", properties=properties, required=required, additionalProperties=False)


WORD, FLAG = {"type": "string", "maxLength": 12}, {"type": "boolean"}
AGE = {"type": "integer", "minimum": 0, "maximum": 120}
SCHEMAS = [
    FLAG,
    AGE,
    {"enum": ["red", "grün", "🦜", None, 3]},
    {"const": {"a": [1, 2]}},
    {"type": "number", "exclusiveMinimum": -1.5, "maximum": 2.25},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {"type": "string", "format": "date"},
    {"type": ["string", "null"], "maxLength": 8},
    {"type": "array", "items": AGE, "minItems": 2, "maxItems": 4},
    {"type": "array", "prefixItems": [WORD, FLAG], "items": False, "minItems": 2},
    {"type": "object", "additionalProperties": AGE, "maxProperties": 2},
    {"anyOf": [AGE, record(name=WORD)]},
    {"oneOf": [record(kind={"const": "cat"}, age=AGE), record(kind={"const": "dog"}, good=FLAG)]},
    {"allOf": [AGE, {"multipleOf": 5}]},
    record(name=WORD, age=AGE),
    record(**{'a "key"': FLAG, "名": AGE}),
    record(person=record(name=WORD), tags={"type": "array", "items": WORD, "maxItems": 2}),
    record(name=WORD, age=AGE) | {"required": []},
    record(first={"$ref": "#/$defs/age"}, second={"$ref": "#/$defs/age"}) | {"$defs": {"age": AGE}},
    record(age=AGE, child={"anyOf": [{"type": "null"}, {"$ref": "#"}]}),
]


async def test_sampled_replies_keep_to_their_schemas(smollm):
    cases = [(schema, seed) for schema in SCHEMAS for seed in range(10 if SLOW else 1)]
    async with LLM(smollm, device="cpu", kv_cache_tokens=16384) as llm:
        streams = [
            llm.chat(
                [{"role": "user", "content": "Describe a pet in JSON."}],
                response_format={"type": "json_schema", "json_schema": {"schema": schema}},
                seed=index,
                max_tokens=48,
            )
            for index, (schema, _) in enumerate(cases)
        ]
        replies = await asyncio.gather(*streams)
    whole = [(r, s) for r, (s, _) in zip(replies, cases, strict=True) if r.finish_reason == "stop"]
    print(f"{len(whole)} of {len(cases)} replies ended by themselves")
    assert len(whole) >= 0.8 * len(cases)
    for reply, schema in whole:
        jsonschema.validate(json.loads(reply.text), schema)


@pytest.fixture(scope="module")
def granite():
    if not SLOW:
        pytest.skip("runs a model of 1.3 billion parameters; set ASERVE_TEST_SLOW=1")
    with serving(GRANITE, "--kv-cache-tokens=4096") as server:
        yield server.url


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_round_trip_through_chat(granite, choice):
    client = openai.OpenAI(base_url=f"{granite}/v1", api_key="-")
    tools = [{"type": "function", "function": WEATHER | {"strict": True}}]
    common = dict(model="", tools=tools, temperature=0, max_tokens=40)
    with client.chat.completions.stream(messages=ASKED, tool_choice=choice, **common) as stream:
        message = stream.get_final_completion().choices[0].message
    [call] = message.tool_calls
    assert call.function.parsed_arguments == {"city": "Oslo"}
    history = [*ASKED, message, {"role": "tool", "tool_call_id": call.id, "content": RESULT}]
    assert (
        "17"
        in client.chat.completions.create(messages=history, **common).choices[0].message.content
    )


def test_a_round_trip_through_responses(granite):
    client = openai.OpenAI(base_url=f"{granite}/v1", api_key="-")
    tools = [{"type": "function", **WEATHER}]
    common = dict(model="", tools=tools, temperature=0, max_output_tokens=40)
    with client.responses.stream(input=ASKED, **common) as stream:
        [call] = stream.get_final_response().output
    assert json.loads(call.arguments) == {"city": "Oslo"}
    history = [*ASKED, call, dict(type="function_call_output", call_id=call.call_id, output=RESULT)]
    with client.responses.stream(input=history, **common) as stream:
        assert "17" in "".join(e.delta for e in stream if e.type == "response.output_text.delta")


def test_a_round_trip_through_messages(granite):
    client = anthropic.Anthropic(base_url=granite, api_key="-")
    tool = dict(name="weather", description=WEATHER["description"])
    tools = [tool | {"input_schema": WEATHER["parameters"]}]
    common = dict(model="", tools=tools, max_tokens=40, extra_body={"temperature": 0})
    with client.messages.stream(messages=ASKED, **common) as stream:
        [call] = stream.get_final_message().content
    assert call.input == {"city": "Oslo"}
    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    history = [*ASKED, dict(role="assistant", content=[call]), dict(role="user", content=[result])]
    with client.messages.stream(messages=history, **common) as stream:
        assert "17" in stream.get_final_text()
