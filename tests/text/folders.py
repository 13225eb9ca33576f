"""Checkpoints without weights, and a small template in the manner of each family."""

import json

from tokenizers import AddedToken, Tokenizer

from tests.checkpoints import SMALL, TEMPLATE, write_tokenizer

WEATHER = {
    "name": "weather",
    "description": "The weather in a city.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string"}},
        "required": ["city"],
    },
}
TOOLS = [{"type": "function", "function": WEATHER}]


def deepseek(text):
    """Write `<|tool calls begin|>` with the characters that DeepSeek uses."""
    for words in ("calls begin", "call begin", "sep", "call end", "calls end"):
        text = text.replace(
            f"<|tool {words}|>", f"<\uff5ctool {words}\uff5c>".replace(" ", "\u2581")
        )
    return text


def _template(call, sign=""):
    return (
        f"{{# {sign} #}}{{% if tools %}}{{{{ tools | tojson }}}}{{% endif %}}"
        "{% for m in messages %}<s>{{ m.role }}\n{{ m.content or '' }}"
        f"{{% for c in m.tool_calls %}}{call}{{% endfor %}}</s>{{% endfor %}}"
        "{% if add_generation_prompt %}<s>assistant\n"
        "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
    )


_OBJECT = '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}'
TEMPLATES = {
    "hermes": _template(f"<tool_call>{_OBJECT}</tool_call>"),
    "llama3": _template(_OBJECT, "<|start_header_id|>ipython"),
    "mistral": _template(f"[TOOL_CALLS][{_OBJECT}]{{{{ c.id }}}}"),
    "deepseek": deepseek(
        _template("{{ '<|tool calls begin|>' + c.function.name + c.function.arguments }}")
    ),
    "granite": "{# <|tool_call|> #}{{ tools | tojson if tools }}" + TEMPLATE,
}
_TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
_SPECIAL_TAGS = ["[TOOL_CALLS]", "[ARGS]", "<|tool_call|>", "<|python_tag|>"]


def write_folder(folder, template=TEMPLATE, generation=None, **config):
    folder.mkdir(exist_ok=True)
    write_tokenizer(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in _TAGS])
    tokenizer.add_special_tokens(_SPECIAL_TAGS)
    tokenizer.save(str(folder / "tokenizer.json"))
    edit(folder / "tokenizer_config.json", chat_template=template)
    (folder / "config.json").write_text(json.dumps(SMALL | {"model_type": "llama"} | config))
    if generation:
        (folder / "generation_config.json").write_text(json.dumps(generation))
    return folder


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
