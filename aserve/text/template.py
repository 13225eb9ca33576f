"""A checkpoint's chat template. It is a stranger's program, so it runs in Jinja's sandbox."""

import json
from collections.abc import Mapping
from datetime import datetime
from importlib.resources import files
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from aserve.core.checkpoint import read_settings
from aserve.core.errors import RequestError, StartupError
from aserve.core.tokenizer_files import named_tokens, read_tokenizer_settings

# Their makers publish a description of the prompt format in place of a template.
_SHIPPED_TEMPLATES = ("deepseek_v32", "deepseek_v4")


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self.source = source
        self._special_tokens = special_tokens
        self._compiled: Template | None = None
        self.variables: frozenset[str] = frozenset()  # every name that it reads
        # A template that is absent or broken is no reason to refuse plain completions.
        absent = "This model has no chat template. Use plain completions, or a chat model."
        self.fault = "" if source else absent
        try:
            tree = (sandbox := _sandbox()).parse(source)
            self.variables = frozenset(node.name for node in tree.find_all(nodes.Name))
            self._compiled = sandbox.from_string(tree) if source else None
        except TemplateError as error:
            self.fault = f"This model's chat template is not valid Jinja: {error}"

    def mentions(self, role: str) -> bool:
        return f"'{role}'" in self.source or f'"{role}"' in self.source

    def render(self, variables: Mapping[str, Any]) -> str:
        if self._compiled is None:
            raise RequestError(self.fault, "messages")
        try:
            return self._compiled.render({**self._special_tokens, **variables})
        except Exception as error:  # a template can fail in any way that Python can
            raise RequestError(
                f"The model's chat template refused these messages: {error}", "messages"
            ) from None


def read_special_tokens(folder: Path) -> dict[str, str]:
    """Such as `{"bos_token": "<s>"}`."""
    return named_tokens(read_tokenizer_settings(folder))


def read_template_sources(folder: Path) -> tuple[str, str]:
    """The template for plain chats and the one for chats with tools, which is seldom another."""
    written = read_settings(folder / "tokenizer_config.json").get("chat_template")
    written = written or read_settings(folder / "chat_template.json").get("chat_template") or ""
    paths = {
        "default": folder / "chat_template.jinja",
        "tool_use": folder / "additional_chat_templates" / "tool_use.jinja",
    }
    try:
        if isinstance(written, str):
            sources = {"default": written}
        elif isinstance(written, dict):
            sources = {name: str(source) for name, source in written.items()}
        else:
            sources = {entry["name"]: str(entry["template"]) for entry in written}
        sources |= {name: f.read_text("utf-8-sig") for name, f in paths.items() if f.exists()}
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise StartupError(f"The chat template in {folder} cannot be read: {error!s}") from None
    default = sources.get("default") or _shipped_template(folder)
    return default, sources.get("tool_use", default)


def _shipped_template(folder: Path) -> str:
    model_type = read_settings(folder / "config.json").get("model_type")
    if model_type not in _SHIPPED_TEMPLATES:
        return ""
    names = "deepseek_common.jinja", f"{model_type}.jinja"
    return "".join((files("aserve.text") / "templates" / name).read_text("utf-8") for name in names)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _sandbox() -> ImmutableSandboxedEnvironment:
    """The dialect that templates are written for, which is that of transformers."""

    def refuse(message: str) -> NoReturn:
        raise TemplateError(message)

    def to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **layout)

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    sandbox.filters["tojson"] = to_json  # Jinja's own escapes for HTML and sorts keys
    sandbox.globals["raise_exception"] = refuse
    sandbox.globals["strftime_now"] = lambda layout: datetime.now().strftime(layout)
    return sandbox
