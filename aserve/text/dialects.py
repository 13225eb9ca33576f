"""How each family of models writes tool calls, and how to tell the family from its template."""

import re
import secrets
import string
from dataclasses import dataclass

THINK, END_THINK = "<think>", "</think>"


@dataclass(frozen=True, kw_only=True)
class Dialect:
    name: str
    signs: tuple[str, ...]  # a template that holds all of these speaks the dialect
    openers: tuple[str, ...]  # any of these ends the answer's text and begins the calls
    fillers: tuple[str, ...] = ()  # other markup among the calls, which means nothing
    # Finds the name in what stands before bare arguments. Without it, a call is a JSON object.
    header: re.Pattern[str] | None = None
    header_tags: tuple[str, ...] = ()
    unmarked: bool = False  # a reply may also begin with a call's object and no opener
    layout: str  # one call, for templates that cannot write it themselves

    @property
    def tags(self) -> tuple[str, ...]:
        return self.openers + self.fillers + self.header_tags

    def write(self, name: str, arguments: str) -> str:
        return self.layout % {"name": name, "arguments": arguments}


_OBJECT = '{"name": "%(name)s", "arguments": %(arguments)s}'
# DeepSeek's tags use a full-width bar and a lower block.
_CALLS, _CALL, _SEPARATOR, _END_CALL, _END_CALLS = (
    f"<\uff5ctool {words}\uff5c>".replace(" ", "\u2581")
    for words in ("calls begin", "call begin", "sep", "call end", "calls end")
)

HERMES = Dialect(
    name="hermes",
    signs=("<tool_call>",),
    openers=("<tool_call>",),
    fillers=("</tool_call>",),
    layout=f"<tool_call>\n{_OBJECT}\n</tool_call>",
)
DIALECTS = (
    Dialect(
        name="deepseek",
        signs=(_CALLS,),
        openers=(_CALLS, _CALL),
        fillers=(_END_CALL, _END_CALLS, "```"),
        header=re.compile(rf"(?:function{_SEPARATOR})?([\w.-]+)(?:{_SEPARATOR}|\s*```json)?\s*"),
        header_tags=(_SEPARATOR,),
        layout=f"{_CALLS}{_CALL}function{_SEPARATOR}%(name)s\n```json\n%(arguments)s\n```"
        f"{_END_CALL}{_END_CALLS}",
    ),
    Dialect(
        name="mistral",
        signs=("[TOOL_CALLS]",),
        openers=("[TOOL_CALLS]",),
        header=re.compile(r"([\w.-]+)(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?\s*"),
        header_tags=("[CALL_ID]", "[ARGS]"),
        layout=f"[TOOL_CALLS][{_OBJECT}]",
    ),
    Dialect(
        name="granite",
        signs=("<|tool_call|>",),
        openers=("<|tool_call|>", "<tool_call>"),  # the small models write either
        fillers=("</tool_call>",),
        layout=f"<|tool_call|>[{_OBJECT}]",
    ),
    HERMES,
    Dialect(
        name="llama3",
        signs=("<|start_header_id|>", "ipython"),
        openers=("<|python_tag|>",),
        unmarked=True,
        layout='{"name": "%(name)s", "parameters": %(arguments)s}',
    ),
)


def recognize(template: str) -> Dialect:
    """A model whose template shows no dialect is taught that of Hermes in its prompt."""
    return next((d for d in DIALECTS if all(sign in template for sign in d.signs)), HERMES)


def new_call_id() -> str:
    """Nine letters and digits, since Mistral's templates refuse any other kind."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
