"""Published chat templates get images as transformers gives them, and lose none."""

import importlib.util
import re
from pathlib import Path

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from aserve.core.convert import convert
from aserve.text.chat import Chat
from aserve.text.chat_format import ChatFormat
from aserve.text.images import ImageChatFormat
from tests.checkpoints import TEMPLATE

PLACEHOLDERS = {
    "qwen3_5_think": "<|image_pad|>",
    "qwen2_5_vl": "<|image_pad|>",
    "gemma3": "<start_of_image>",
    "gemma4": "<|image|>",
    "smolvlm": "<image>",
    "llava_next": "<image>",
}
IMAGE = {"type": "image"}


def text(words):
    return {"type": "text", "text": words}


def published(name):
    if (trl := importlib.util.find_spec("trl")) is None:
        pytest.skip("needs trl's chat templates")
    return (Path(trl.origin).with_name("chat_templates") / f"{name}.jinja").read_text()


def render(folder, source, placeholder, **fields):
    (folder / "chat_template.jinja").write_text(source)
    return ImageChatFormat(ChatFormat(folder), placeholder).render(convert(fields, Chat), None)


@pytest.mark.parametrize(("name", "placeholder"), PLACEHOLDERS.items())
def test_a_conversation_is_rendered_as_transformers_does(tmp_path, name, placeholder):
    messages = [
        {"role": "user", "content": [IMAGE, text("First. "), IMAGE]},
        {"role": "assistant", "content": [text("Yes.")]},
        {"role": "user", "content": [text("Second. "), IMAGE, text(" Well?")]},
    ]
    source = published(name)
    rendered = render(tmp_path, source, placeholder, messages=messages)
    (wanted,), _ = render_jinja_template(
        [messages], chat_template=source, add_generation_prompt=True
    )
    assert placeholder.join(rendered.texts) == wanted and rendered.order == [0, 1, 2]


@pytest.mark.parametrize(("name", "placeholder"), [*PLACEHOLDERS.items(), ("", "<image>")])
def test_tool_results_keep_their_images_and_a_quoted_placeholder_is_no_image(
    tmp_path, name, placeholder
):
    calls = [{"id": id, "function": {"name": "look", "arguments": "{}"}} for id in "ab"]
    messages = [
        {"role": "user", "content": f"What does {placeholder} mean?"},
        {"role": "assistant", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "b", "content": [text("Later"), IMAGE]},
        {"role": "tool", "tool_call_id": "a", "content": [text("Earlier"), IMAGE]},
    ]
    tools = [{"function": {"name": "look", "description": f"Gives an {placeholder}."}}]
    source = published(name) if name else TEMPLATE  # which knows nothing of images
    texts, order, _ = render(tmp_path, source, placeholder, messages=messages, tools=tools)
    assert order == [1, 0] and len(texts) == 3
    assert texts[0].count(placeholder) == 2 and re.search("(?s)Earlier.*Later", "".join(texts))
    assert "qwen" not in name or all(each.endswith("<|vision_start|>") for each in texts[:2])
