"""Agents' conversations under every published template. Each word in capitals has to arrive."""

import json
import re

import pytest

from aserve.core.convert import convert
from aserve.text.chat import Chat
from tests.text.published import SOURCES, as_transformers_renders, preparer_of, prompt_of

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": n, "description": d, "parameters": PARAMETERS}}
    for n, d in (("weather", "FORECASTS"), ("clock", "HOURS"))
]


def said(role, text, **fields):
    return {"role": role, "content": text, **fields}


def calling(text, *cities, **fields):
    calls = [
        {"id": f"call_{city}", "function": {"name": name, "arguments": json.dumps({"city": city})}}
        for name, city in zip(("weather", "clock"), cities, strict=False)
    ]
    return said("assistant", text, tool_calls=calls, **fields)


def result(city, text, **fields):
    return said("tool", text, tool_call_id=f"call_{city}", **fields)


ASK, AGAIN, ANSWER = said("user", "ASKING"), said("user", "AGAIN"), said("assistant", "REPLYING")
FAULTY = {"id": "call_OSLO", "function": {"name": "weather", "arguments": '{"city": "OSLO'}}
CONVERSATIONS = {
    "system and developer": [said("system", "RULES"), said("developer", "ORDERS"), ASK],
    "a later developer message": [
        said("system", "RULES"), ASK, ANSWER, said("developer", "ORDERS"), AGAIN,
    ],
    "two user turns": [ASK, AGAIN],
    "two assistant turns": [ASK, ANSWER, said("assistant", "ADDING"), AGAIN],
    "an answer that quotes a tag": [ASK, said("assistant", "WRITE `</think>` LAST"), AGAIN],
    "an empty reply": [ASK, said("assistant", ""), AGAIN],
    "parallel calls": [
        ASK, calling(None, "OSLO", "ROME"), result("OSLO", "SNOW"), result("ROME", "NOON"),
    ],
    "text beside a call": [ASK, calling("LOOKING", "OSLO"), result("OSLO", "SNOW")],
    "a result and text": [ASK, calling(None, "OSLO"), result("OSLO", "SNOW"), AGAIN],
    "faulty arguments": [ASK, said("assistant", None, tool_calls=[FAULTY]), result("OSLO", "SNOW")],
    "a result whose call was pruned": [ASK, ANSWER, result("OSLO", "SNOW")],
    "a long task": [
        said("system", "RULES"), said("developer", "ORDERS"), ASK,
        calling("LOOKING", "OSLO", "ROME", reasoning="hm"),
        result("OSLO", "SNOW"), result("ROME", "NOON", is_error=True),
        calling("RETRYING", "LIMA", reasoning="hm"), result("LIMA", "MIST"),
        ANSWER, AGAIN, calling(None, "BERN"), result("BERN", "RAIN"),
    ],
}  # fmt: skip
# The others are copies of these, with marks for training.
every_template = pytest.mark.parametrize("name", [n for n in SOURCES if "_training" not in n])


def test_there_are_many():
    assert len(SOURCES) >= 100


@pytest.mark.parametrize("name", SOURCES)
def test_no_part_vanishes(name, caplog):
    caplog.set_level("INFO", "aserve.text")
    for title, messages in CONVERSATIONS.items():
        prompt = prompt_of(name, messages, tools=TOOLS)
        written = json.dumps(messages).replace("call_", "call_x")
        words = list(dict.fromkeys(re.findall(r"\b[A-Z]{4,}\b", written)))
        assert [w for w in [*words, "FORECASTS", "HOURS"] if w not in prompt] == [], title
        texts = [m["content"] for m in messages if m["content"] and m["content"] != "ORDERS"]
        assert [prompt.count(text) for text in texts] == [1] * len(texts), title
        texts = [text for text in texts if text != "RULES"]
        assert sorted(texts, key=prompt.index) == texts, title
    assert "plainer" not in caplog.text and "not understood" not in caplog.text


@every_template
def test_what_a_template_can_render_is_as_in_transformers(name):
    messages = [ASK, ANSWER, AGAIN]
    given = messages
    if name.startswith(("idefics", "llava", "smolvlm")) and not name.startswith("smolvlm_v2"):
        given = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
    assert prompt_of(name, messages) == as_transformers_renders(
        name, given, add_generation_prompt=True
    )


@every_template
def test_the_model_can_tell_an_error_and_which_call_a_result_answers(name):
    calls, snow, noon = (
        calling(None, "OSLO", "ROME"),
        result("OSLO", "SNOW"),
        result("ROME", "NOON"),
    )
    prompt = prompt_of(name, [ASK, calls, snow, noon], tools=TOOLS)
    assert prompt_of(name, [ASK, calls, noon, snow], tools=TOOLS) == prompt
    failed = prompt_of(name, [ASK, calls, snow | {"is_error": True}, noon], tools=TOOLS)
    assert failed == prompt.replace("SNOW", "Error: SNOW")


@every_template
def test_a_prefill_ends_where_the_turn_does(name):
    def continued(text):
        return prompt_of(name, [ASK, said("assistant", text)], continue_final_message=True)

    opening = continued("REPLYING").removesuffix("REPLYING")
    assert "ASKING" in opening and "REPLYING" not in opening
    for text in ("<", ">", "|", "s", "\n", " a ", "ASKING", "a</think>b", '{"'):
        assert continued(text) == opening + text


@every_template
def test_reasoning_that_is_sent_back_reaches_a_template_that_shows_any(name):
    messages = [ASK, calling("", "OSLO"), result("OSLO", "SNOW")]
    function = {"name": "weather", "arguments": {"city": "OSLO"}}
    theirs = said("assistant", "", tool_calls=[{"id": "call_OSLO", "function": function}])
    theirs |= dict.fromkeys(("reasoning_content", "thinking"), "PONDERING")
    try:
        shown = as_transformers_renders(
            name, [ASK, theirs, messages[2]], tools=TOOLS, enable_thinking=True
        )
    except Exception:  # it takes no calls
        shown = ""
    messages[1] |= {"reasoning": "PONDERING"}
    prompt = prompt_of(name, messages, tools=TOOLS, enable_thinking=True)
    assert prompt.count("PONDERING") == shown.count("PONDERING")


@every_template
def test_thinking_and_effort_reach_the_templates_that_read_them(name):
    on, off = (prompt_of(name, [ASK], enable_thinking=switch) for switch in (True, False))
    for variable in ("thinking", "enable_thinking"):
        if f"{variable} is " in SOURCES[name] or variable == "enable_thinking" in SOURCES[name]:
            theirs = [
                as_transformers_renders(name, [ASK], add_generation_prompt=True, **{variable: b})
                for b in (True, False)
            ]
            assert theirs[0] == theirs[1] or [on, off] == theirs
    efforts = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
    prompts = {prompt_of(name, [ASK], reasoning_effort=effort) for effort in efforts}
    assert len(prompts) > 1 or "reasoning_effort" not in SOURCES[name]


@pytest.mark.parametrize("name", ["deepseekv3_v5", "mistral_medium_3_5", "qwen3", "gemma4_v10"])
def test_thinking_can_be_switched(name):
    assert len({prompt_of(name, [ASK], enable_thinking=switch) for switch in (True, False)}) == 2


def test_an_effort_that_a_template_lacks_becomes_the_nearest():
    def prompt(effort):
        return prompt_of("qwen3_8", [ASK], reasoning_effort=effort)

    assert prompt("minimal") == prompt("low") != prompt("xhigh") == prompt("max")


def test_deepseek_v3_1_is_taught_the_format_that_its_history_shows():
    prompt = prompt_of("deepseekv3_v5", CONVERSATIONS["parallel calls"], tools=TOOLS)
    heads = re.findall("call\u2581begin\uff5c>(\\w+)<\uff5ctool\u2581sep\uff5c>(.)", prompt)
    assert heads == [("FUNCTION_NAME", "{"), ("weather", "{"), ("clock", "{")]


def test_a_schema_on_which_the_template_fails_is_listed_as_json(caplog):
    caplog.set_level("INFO", "aserve.text")
    parameters = {"properties": {"days": {"type": "integer", "enum": [1, 7], "default": 1}}}
    tools = [{"function": {"name": "weather", "parameters": parameters}}]
    assert json.dumps(parameters) in prompt_of("gptoss", [ASK], tools=tools)
    assert "plainer" in caplog.text


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "qwen3_5_nothink"])
def test_a_prefill_may_open_the_reasoning(name):
    fields = {"messages": [ASK, said("assistant", "<think>Hm")], "continue_final_message": True}
    prompt, markup = preparer_of(name).chat_format.render(convert(fields, Chat))
    assert prompt.endswith("assistant\n<think>Hm") and markup.thinking == "begun"
