import pytest

from aserve.core.errors import RequestError
from aserve.text.chat import custom_input
from tests.checkpoints import TEMPLATE
from tests.text.folders import TEMPLATES, TOOLS, write_folder
from tests.text.test_chat import CALL, HELLO, HISTORY, render

PATCH = {"type": "custom", "custom": {"name": "patch"}}


@pytest.fixture
def folder(tmp_path):
    return write_folder(tmp_path, TEMPLATES["hermes"])


def test_the_older_form_of_a_call_gives_the_same_prompt(folder):
    older = [
        *HELLO,
        {"role": "assistant", "function_call": CALL["function"]},
        {"role": "function", "name": "weather", "content": "Snow"},
    ]
    assert render(folder, older)[0] == render(folder, HISTORY)[0]


def test_a_custom_tool_is_a_function_of_one_string(folder):
    grammar = {"type": "grammar", "grammar": {"syntax": "regex", "definition": "x+y"}}
    tool = {"type": "custom", "custom": {"name": "patch", "format": grammar}}
    call = {"type": "custom", "custom": {"name": "patch", "input": "xy"}}
    prompt, _ = render(folder, [*HELLO, {"role": "assistant", "tool_calls": [call]}], tools=[tool])
    assert "x+y" in prompt and '{"name": "patch", "arguments": {"input": "xy"}}' in prompt


@pytest.mark.parametrize("arguments", ['{"input": "a\\nb"}', '{"patch": "a\nb"}', "a\nb"])
def test_a_custom_tools_input(arguments):
    assert custom_input(arguments) == "a\nb"


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_allowed_tools(folder, mode):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [PATCH]}}
    prompt, markup = render(folder, tools=[*TOOLS, PATCH], tool_choice=choice)
    assert set(markup.functions) == {"patch"} and markup.forced == (mode == "required")
    assert "patch" in prompt and "weather" not in prompt
    with pytest.raises(RequestError, match="tools lacks"):
        render(folder, tools=TOOLS, tool_choice=choice)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, "||"),
        ({"enable_thinking": True}, "True|True|"),
        ({"reasoning_effort": "high"}, "True|True|high"),
        ({"enable_thinking": True, "chat_template_kwargs": {"thinking": False}}, "False|False|"),
    ],
)
def test_thinking_is_switched_under_both_names(tmp_path, fields, expected):
    template = TEMPLATE + "{{ thinking }}|{{ enable_thinking }}|{{ reasoning_effort }}"
    assert render(write_folder(tmp_path, template), **fields)[0].endswith(f"\n{expected}")


@pytest.mark.parametrize("reads", ["", "{{ documents[0].text if documents }}"])
def test_documents_reach_the_prompt_once(tmp_path, reads):
    folder = write_folder(tmp_path, reads + TEMPLATE)
    assert render(folder, documents=[{"text": "Snow"}])[0].count("Snow") == 1
