"""The calls that each published template writes, as transformers renders them, are read back."""

import json
import random
import re
from functools import cache, partial

import jsonschema
import pytest

from aserve.core.convert import convert
from aserve.core.matchers import load_vocabulary, new_matcher
from aserve.llm.params import Params
from aserve.text.chat import Chat
from tests.text.published import (
    SOURCES,
    VOCAB_SIZE,
    as_transformers_renders,
    folder_of,
    preparer_of,
)
from tests.text.replies import reply_of, reply_of_ids

ASK = {"role": "user", "content": "ASKING"}
THINKING = {"enable_thinking": True, "thinking": True}
STRING = {"type": "string"}
EDIT = {
    "type": "object",
    "properties": {
        "code": STRING,
        "count": {"type": "integer"},
        "force": {"type": "boolean"},
        "options": {"type": "object"},
        "ratio": {"type": "number"},
        "tags": {"type": "array", "items": STRING},
        "zip": STRING,
    },
    "required": ["code"],
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A.", "parameters": schema}}
    for name, schema in (("edit", EDIT), ("list_all", {"type": "object", "properties": {}}))
]
CODE = "  if a < b:\n\tprint(\"é 🦜\", 'x') \\n {[\n"
NESTED = {"depth": [1, {"on": False}], "name": "7"}
CALLS = [
    ("edit", {"code": CODE, "count": 3, "force": True, "options": NESTED, "ratio": -0.5}),
    ("edit", {"code": "true", "tags": ["1", "b"], "zip": "12345"}),
    ("list_all", {}),
]
# The template that is left out names them only to refuse them.
CALLING = [name for name in SOURCES if "tool_calls" in SOURCES[name] and name != "mistral_v2"]
# What follows a reply in a prompt, and is a stop token to the model.
TURN_END = re.compile(
    r"(<\|(im_end|eot_id|eot|user|observation|call|return|content_model_end_sampling)\|>|</s>"
    "|<\uff5cend\u2581of\u2581sentence\uff5c>|<turn\\|>|<\\|tool_response>|</assistant>)\\s*\\Z"
)


@cache
def written(name, first, last, **fields):
    """What the template has the model write after its prompt, or None if it drops a call."""
    for encode in (dict, partial(json.dumps, ensure_ascii=False)):  # some take only text
        for content in ("", None):
            calls = [
                {"id": f"abcdefgh{n}", "type": "function"}
                | {"function": {"name": function, "arguments": encode(arguments)}}
                for n, (function, arguments) in enumerate(CALLS[first:last])
            ]
            turn = {"role": "assistant", "content": content, "tool_calls": calls, **fields}
            try:
                whole = as_transformers_renders(name, [ASK, turn], tools=TOOLS, **THINKING)
            except Exception:  # it refuses this form
                continue
            reply = whole.rpartition("ASKING")[2]
            if len(re.findall("edit|list_all", reply)) >= len(calls):
                return TURN_END.sub("", after_prompt(name, reply))
    return None


def after_prompt(name, reply):
    prompt = as_transformers_renders(name, [ASK], add_generation_prompt=True, **THINKING)
    opening = prompt.rpartition("ASKING")[2]
    if reply.startswith(opening):
        return reply[len(opening) :]
    # The prompt opens the reasoning, and a past turn shows it empty or not at all.
    turn = opening.partition("<think>")[0]
    assert reply.startswith(turn) and turn != opening
    rest = reply[len(turn) :].removeprefix("<think>")
    return rest if "</think>" in rest else "</think>" + rest


def job_of(name, tools=TOOLS, **fields):
    fields = {"messages": [ASK], "tools": tools, "enable_thinking": True, **fields}
    return preparer_of(name).chat(convert(fields, Chat), convert(fields, Params))


def calls_in(completion):
    return [(call.name, json.loads(call.arguments)) for call in completion.tool_calls]


@pytest.mark.parametrize("name", CALLING)
def test_the_calls_that_a_template_writes_are_read_back(name):
    job, spans = job_of(name), [(0, 1), (1, 2), (2, 3), (0, 3)]
    replies = {span: text for span in spans if (text := written(name, *span))}
    assert len(replies) >= (3 if name.startswith(("llama3", "gptoss")) else 4)
    for (first, last), text in replies.items():
        for streamed in (False, True):
            completion = reply_of(preparer_of(name), job, text, streamed).completion()
            assert json.dumps(calls_in(completion)) == json.dumps(CALLS[first:last])
            assert (completion.text, completion.reasoning) == ("", None)
            assert completion.finish_reason == "tool_calls"


@pytest.mark.parametrize(
    "name",
    ["qwen3", "qwen3_6", "glm4moe", "glm5", "deepseekv4_1_flash", "gemma4_v10", "gptoss", "inkling",
     "muse_glimmer", "lfm2_2_5", "mistral_large_4", "laguna_v4"],
)  # fmt: skip
def test_the_reasoning_that_a_template_writes_is_split_off(name):
    text = written(name, 1, 2, reasoning_content="PONDERING", thinking="PONDERING")
    reply = reply_of(preparer_of(name), job_of(name), text, streamed=True)
    completion = reply.completion()
    assert (completion.reasoning, completion.text) == ("PONDERING", "")
    assert calls_in(completion) == CALLS[1:2]
    assert len("PONDERING") < reply.reasoning_tokens < len("PONDERING") + 25


# One template for each syntax.
FORMATS = [
    "qwen3", "qwen3_coder", "nemotron_3_nano", "glm4moe", "glm5", "deepseekv3_v4", "deepseekv3_v5",
    "deepseekv4_1_flash", "gemma4_v10", "gptoss", "inkling", "muse_glimmer", "lfm2_v2",
    "olmo3_instruct", "llama3_1", "mistral_large_4",
]  # fmt: skip
BOUNDED = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 3},
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "unit": {"enum": ["c", "12"]},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "note": {"anyOf": [{"type": "string", "maxLength": 2}, {"type": "null"}]},
        "sure": {"type": "boolean"},
        "stops": {"type": "array", "items": {"$ref": "#/$defs/stop"}, "minItems": 1, "maxItems": 2},
    },
    "required": ["code", "stops"],
    "additionalProperties": False,
    "$defs": {
        "stop": {
            "type": "object",
            "properties": {
                "at": {"type": "string", "maxLength": 2},
                "on": {"$ref": "#/$defs/stop"},
            },
            "required": ["at"],
            "additionalProperties": False,
        }
    },
}
ANSWER = {"type": "object", "properties": {"n": {"const": 1}}, "required": ["n"]}
FORMAT = {
    "type": "json_schema",
    "json_schema": {"schema": ANSWER | {"additionalProperties": False}},
}


@cache
def vocabulary_of(name):
    return load_vocabulary(folder_of(name), VOCAB_SIZE)


def allows(name, job, text):
    matcher = new_matcher(vocabulary_of(name), job.sampling.grammar)
    ids = preparer_of(name).tokenizer.encode(text, add_special_tokens=False, limit=9999)
    return matcher.consume_tokens(ids) and matcher.is_accepting()


def sampled(name, job, chance):
    """A reply of random tokens that the job's grammar allows."""
    matcher, ids = new_matcher(vocabulary_of(name), job.sampling.grammar), []
    special = preparer_of(name).tokenizer.added.values()
    while not (matcher.is_accepting() and (chance.random() < 0.7 or matcher.is_stopped())):
        allowed = [id for id, bias in enumerate(matcher.compute_logit_bias()) if bias]
        assert not matcher.is_error(), matcher.get_error()
        if matcher.is_stopped():
            break
        weights = [30 if id in special else 1 for id in allowed]  # or reasoning would run on
        ids += chance.choices(allowed, weights)
        if ids[-1] == vocabulary_of(name).eos_token:
            ids.pop()
            break
        assert matcher.consume_token(ids[-1])
    return reply_of_ids(preparer_of(name), job, ids, streamed=True).completion()


@pytest.fixture(params=FORMATS)
def name(request):
    yield request.param
    preparer_of(request.param).close()
    preparer_of.cache_clear()  # a closed preparer compiles no more grammars


def test_forced_calls_are_in_the_models_own_syntax_and_fit_their_schema(name):
    job = job_of(name, tool_choice="required")
    for span in [(0, 1), (0, 2)]:
        if text := written(name, *span):
            text = re.sub(r"\A(\n<think></think>\n|<\|content_text.*?model\|>)", "", text)
            assert allows(name, job, text), text
    tools = [{"function": {"name": "plan", "parameters": BOUNDED, "strict": True}}]
    chance = random.Random(name)
    forced = job_of(name, tools, tool_choice="required")
    either = job_of(name, tools, response_format=FORMAT)
    assert forced.markup.dialect == either.markup.dialect == job.markup.dialect
    for job in [forced, either] * 8:
        completion = sampled(name, job, chance)
        assert completion.tool_calls or job is either
        assert completion.text == ("" if completion.tool_calls else '{"n": 1}')
        for function, arguments in calls_in(completion):
            assert function == "plan"
            jsonschema.validate(arguments, BOUNDED)
    markup, answer = either.markup, '{"n": 1}'
    if markup.channels:
        answer = markup.channels.text_header + answer + markup.channels.last_end
    answer = markup.think_tags[1] + answer if markup.thinking == "begun" else answer
    assert allows(name, either, answer) and not allows(name, forced, answer)
    assert reply_of(preparer_of(name), either, answer).completion().text == '{"n": 1}'


@pytest.mark.parametrize("name", ["qwen3_coder", "gptoss", "muse_glimmer"], indirect=True)
def test_a_strict_schema_that_the_syntax_cannot_hold_is_forced_as_json(name):
    parameters = {"properties": {"day": {"type": "string", "format": "date"}}, "required": ["day"]}
    tools = [{"function": {"name": "plan", "parameters": parameters, "strict": True}}]
    job = job_of(name, tools, tool_choice="required")
    assert job.markup.dialect.name == ("harmony" if name == "gptoss" else "json")
    for seed in range(3):
        (function, arguments), *_ = calls_in(sampled(name, job, random.Random(seed)))
        assert function == "plan" and re.fullmatch(r"\d{4}-\d\d-\d\d", arguments["day"])
