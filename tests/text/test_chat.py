import json

import pytest

from aserve.core.convert import convert
from aserve.core.errors import RequestError
from aserve.text.chat import Chat
from aserve.text.chat_format import ChatFormat
from tests.checkpoints import TEMPLATE
from tests.text.folders import TEMPLATES, TOOLS, edit, write_folder

HELLO = [{"role": "user", "content": "Hello"}]
CALL = {"id": "call_1", "function": {"name": "weather", "arguments": '{"city":"Oslo"}'}}
HISTORY = [
    *HELLO,
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "call_1", "content": "Snow"},
]


def render(folder, messages=HELLO, **fields):
    return ChatFormat(folder).render(convert({"messages": messages, **fields}, Chat))


def test_a_real_template_renders_as_in_transformers(smollm):
    from transformers import AutoTokenizer

    expected = AutoTokenizer.from_pretrained(smollm).apply_chat_template(
        HELLO, tokenize=False, add_generation_prompt=True
    )
    assert render(smollm)[0] == expected


@pytest.mark.parametrize("family", [*TEMPLATES, None])
def test_a_past_call_reaches_every_template(tmp_path, family):
    folder = write_folder(tmp_path, TEMPLATES.get(family, TEMPLATE))
    prompt, markup = render(folder, HISTORY, tools=TOOLS)
    assert markup.dialect.name == (family or "hermes")
    assert '{"city": "Oslo"}' in prompt  # with a space, so it was parsed and written again
    assert "Snow" in prompt and "The weather in a city." in prompt
    assert "None" not in prompt and "call_1" not in prompt


def test_parallel_calls_get_past_a_template_that_takes_one(tmp_path):
    refusal = "{% for m in messages if m.tool_calls %}{{ raise_exception('one') }}{% endfor %}"
    folder = write_folder(tmp_path, refusal + TEMPLATES["llama3"])
    prompt, _ = render(folder, [*HELLO, {"role": "assistant", "tool_calls": [CALL, CALL]}])
    assert prompt.count('"parameters": {"city": "Oslo"}') == 2


def test_tool_choice_none_hides_the_tools(tmp_path):
    prompt, markup = render(write_folder(tmp_path), tools=TOOLS, tool_choice="none")
    assert "weather" not in prompt and markup.dialect is None


def test_developer_is_system_unless_the_template_knows_it(tmp_path):
    messages = [{"role": "developer", "content": "Answer in French"}]
    assert "<s>system\nAnswer in French" in render(write_folder(tmp_path), messages)[0]
    knowing = write_folder(tmp_path, "{# 'developer' #}" + TEMPLATE)
    assert "<s>developer\nAnswer in French" in render(knowing, messages)[0]


def test_a_template_in_its_own_file(tmp_path):
    folder = write_folder(tmp_path, None)
    with pytest.raises(RequestError, match="no chat template"):
        render(folder)
    (folder / "chat_template.jinja").write_bytes(b"\xef\xbb\xbf{{ bos_token }}a\r\nb")
    assert render(folder)[0] == "<s>a\nb"


def test_named_templates_and_tokens_written_as_objects(tmp_path):
    named = [{"name": "default", "template": "{{ bos_token }}"}]
    named.append({"name": "tool_use", "template": "{{ tools[0].function | tojson }}"})
    folder = write_folder(tmp_path, named)
    edit(folder / "tokenizer_config.json", bos_token={"content": "<s>", "lstrip": False})
    assert render(folder)[0] == "<s>"
    assert json.loads(render(folder, tools=TOOLS)[0]) == TOOLS[0]["function"]


@pytest.mark.parametrize("reach", ["''.__class__.__mro__", "messages.append(1)"])
def test_the_sandbox_holds(tmp_path, reach):
    with pytest.raises(RequestError, match="unsafe"):
        render(write_folder(tmp_path, f"{{{{ {reach} }}}}"))


def test_a_request_cannot_bring_a_template(tmp_path):
    with pytest.raises(RequestError, match="cannot set chat_template"):
        render(write_folder(tmp_path), chat_template_kwargs={"chat_template": "{{ 1 }}"})


def test_the_prompts_end_says_whether_the_model_thinks(tmp_path):
    folder = write_folder(tmp_path, TEMPLATES["hermes"])
    assert render(folder)[1].thinking == "maybe"
    assert render(folder, chat_template_kwargs={"enable_thinking": False})[1].thinking == "never"
    assert render(write_folder(tmp_path, TEMPLATE + "<think>\n"))[1].thinking == "begun"
    assert render(write_folder(tmp_path))[1].thinking == "never"


def test_continuing_the_last_message(tmp_path):
    messages = [*HELLO, {"role": "assistant", "content": "Well,"}]
    prompt, _ = render(write_folder(tmp_path), messages, continue_final_message=True)
    assert prompt.endswith("<s>assistant\nWell,")
