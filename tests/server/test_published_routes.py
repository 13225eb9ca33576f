"""Conversations that only Responses and Messages can spell, through every published template."""

import pytest

from aserve.core.convert import convert
from aserve.server.messages_input import MessagesPrompt
from aserve.server.responses_input import ResponsesBody
from tests.text.folders import WEATHER
from tests.text.published import SOURCES, preparer_of

INSTRUCTED = {
    "instructions": "W1",
    "input": [{"role": "developer", "content": "W2"}, {"role": "user", "content": "W3"}],
}


def after_a_call(is_error):
    use = {"type": "tool_use", "id": "a", "name": "weather", "input": {"city": "W4"}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": "W5", "is_error": is_error}
    turns = [
        {"role": "user", "content": "W2"},
        {"role": "user", "content": "W3"},
        {"role": "assistant", "content": [use]},
        {"role": "user", "content": [result, {"type": "text", "text": "W6"}]},
    ]
    tool = {"name": "weather", "input_schema": WEATHER["parameters"]}
    return convert({"system": "W1", "messages": turns, "tools": [tool]}, MessagesPrompt).chat()


@pytest.mark.parametrize("name", SOURCES)
def test_no_part_of_a_conversation_is_lost(name):
    render = preparer_of(name).chat_format.render
    body = convert(INSTRUCTED, ResponsesBody)
    instructed = render(body.chat(body.items())[0])[0]
    assert [n for n in range(1, 4) if f"W{n}" not in instructed] == []
    fine, failed = (render(after_a_call(is_error))[0] for is_error in (False, True))
    assert [n for n in range(1, 7) if f"W{n}" not in failed] == [] and fine != failed
