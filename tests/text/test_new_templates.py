"""Templates of models that do not exist: nothing in the code can know them."""

import json

import pytest

from aserve.core.errors import RequestError
from aserve.text.chat_format import ChatFormat
from tests.text.folders import TOOLS, _template, write_folder
from tests.text.test_chat import HELLO, HISTORY, render
from tests.text.test_parser import parse

NAME, JSON = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"
EACH = "{% for k, v in c.function.arguments.items() %}"
VALUE = "{{ v if v is string else v | tojson }}"
KEYWORDS = EACH + "{{ k }}={{ v | tojson }}{{ ', ' if not loop.last }}{% endfor %}"
ELEMENTS = EACH + '<x:in name="{{ k }}">' + VALUE + "</x:in>{% endfor %}"
LISTED = "{{ '[' if loop.first }}CALL{{ ']' if loop.last else ', ' }}"
ARGUMENTS = {"city": "12", "days": [1, {"a": None}]}


@pytest.mark.parametrize(
    ("call", "kind"),
    [
        (f"<|act|>{NAME}<|with|>{JSON}<|end_act|>", "json"),
        (f"<function={NAME}>{JSON}</function>", "json"),
        (f'<use>{{"tool_name": "{NAME}", "parameters": {JSON}}}</use>', "json"),
        (f'<use>{{ "{NAME}": {JSON} }}</use>', "json"),
        (f"[RUN]{NAME}[ID]{{{{ c.id }}}}[IN]{JSON}[/RUN]", "json"),
        (f"Action: {NAME}\nInput: {JSON}\n", "json"),
        (f'<x:do name="{NAME}">{ELEMENTS}</x:do>', "tagged"),
        (f"<run>{NAME}({KEYWORDS})</run>", "keywords"),
        (LISTED.replace("CALL", f"{NAME}({KEYWORDS})"), "keywords"),
        (f"```tool_code\n{NAME}({KEYWORDS})\n```\n", "keywords"),
    ],
)  # fmt: skip
def test_a_format_is_derived(tmp_path, call, kind, caplog):
    folder = write_folder(tmp_path, _template(call))
    calls = [{"function": {"name": "weather", "arguments": ARGUMENTS}}] * 2
    turns = [*HELLO, {"role": "assistant", "tool_calls": calls}]
    prompt, markup = render(folder, turns, tools=TOOLS, add_generation_prompt=False)
    assert markup.dialect.name == f"derived-{kind}" and not caplog.records
    written = prompt.rpartition("assistant\n")[2].removesuffix("</s>")
    expected = [("call", "weather"), ("arguments", json.dumps(ARGUMENTS))] * 2
    assert parse(markup, list(written)) == expected


def test_start_up_says_so_if_a_format_is_not_understood(tmp_path, caplog):
    call = f"<{NAME}>{EACH}<{{{{ k }}}}>{VALUE}</{{{{ k }}}}>{{% endfor %}}</{NAME}>"
    folder = write_folder(tmp_path, _template(call))
    ChatFormat(folder)
    (record,) = caplog.records
    assert record.levelname == "WARNING" and "not understood" in record.message
    prompt, markup = render(folder, HISTORY, tools=TOOLS)
    assert markup.dialect.name == "hermes"
    assert prompt.count("<tool_call>") == 2 and "<weather>" not in prompt


def test_tags_for_reasoning_are_derived(tmp_path):
    thought = "{% if m.thinking %}<muse>{{ m.thinking }}</muse>{% endif %}"
    template = f"{{% for m in messages %}}{thought}{{{{ m.content }}}}{{% endfor %}}"
    _, markup = render(write_folder(tmp_path, template))
    assert parse(markup, list("<muse>a</muse>b")) == [("reasoning", "a"), ("text", "b")]


def test_a_message_that_a_template_drops_in_any_form_is_refused(tmp_path):
    template = "{% for m in messages[-7:] %}{{ m.role }}: {{ m.content }}{% endfor %}"
    turns = [{"role": ("user", "assistant")[n % 2], "content": f"Turn {n}"} for n in range(9)]
    with pytest.raises(RequestError, match="drops or misplaces the user message 'Turn 0'"):
        render(write_folder(tmp_path, template), turns)
