"""A model's syntax for tool calls, and those that are known beforehand.

Most are derived from the chat template. One is listed here if some of its templates write no
calls, or if its models stray from their template in ways that a parser has to know.
"""

import hashlib
import json
import re
import secrets
import string
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from aserve.text.argument_syntax import LiteralSyntax, TaggedSyntax

NAME, ID = "$name", "$id"  # stand for a function's name and a call's id in a dialect's markup
TAG = re.compile(r"<[^<>$]*>|\[/?[A-Z_]+\]")
_LEADING_TAGS = re.compile(rf"(?:{TAG.pattern}|[\s\[])*")


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """Two calls are `begin head arguments tail between head arguments tail end`."""

    name: str
    lead: str = ""  # whitespace that models write before `begin`, even with no text before it
    begin: str = ""
    head: str
    arguments: TaggedSyntax | LiteralSyntax | None = None  # None is a JSON object
    compact_json: bool = False  # with no space after its commas and colons
    tail: str = ""
    between: str = ""
    end: str = ""
    signs: tuple[str, ...] = ()  # a template that holds all of these may speak the dialect
    other_tags: tuple[str, ...] = ()  # models also write these around calls
    other_heads: tuple[str, ...] = ()
    unmarked: bool = False  # a reply may begin with a call's JSON object and no tag

    @cached_property
    def opening_tags(self) -> tuple[str, ...]:
        others = (tag for tag in self.other_tags if not tag.startswith("</"))
        return (*TAG.findall(_leading_tags(self.begin + self.head)), *others)

    @cached_property
    def closing_tags(self) -> tuple[str, ...]:
        others = (tag for tag in self.other_tags if tag.startswith("</"))
        return (*TAG.findall(self.tail + self.between + self.end), *others)

    @cached_property
    def heads(self) -> tuple[str, ...]:
        """What may stand between the opening tags and the arguments."""
        whole = self.begin + self.head
        return (whole.removeprefix(_leading_tags(whole)), *self.other_heads)

    @cached_property
    def openers(self) -> tuple[str, ...]:
        """Each may begin calls. Models leave out the tag before a head such as `<function=`."""
        start = self.heads[0].partition(NAME)[0].strip()
        is_markup = start.startswith("<") if self.opening_tags else start[:1] not in "{"
        return (*self.opening_tags, start) if is_markup else self.opening_tags

    @cached_property
    def markup(self) -> tuple[str, ...]:
        """A special token that occurs in any of these has to reach the parser as text."""
        inner = self.arguments.markup if self.arguments else ()
        own = (self.begin, self.head, self.tail, self.between, self.end)
        return (*own, *inner, *self.other_tags, *self.other_heads)

    def write(self, name: str, arguments: str) -> str:
        return self.write_all([(name, arguments)])

    def write_all(self, calls: Iterable[tuple[str, str]]) -> str:
        """Each call is a name and a JSON object."""
        written = (
            self.head.replace(ID, str(index)).replace(NAME, name)
            + (self.arguments.write(json.loads(arguments)) if self.arguments else arguments)
            + self.tail
            for index, (name, arguments) in enumerate(calls)
        )
        return self.begin + self.between.join(written) + self.end


def _leading_tags(markup: str) -> str:
    found = _LEADING_TAGS.match(markup)
    return found[0] if found else ""


_OBJECT = f'{{"name": "{NAME}", "arguments": '
# DeepSeek's tags use a full-width bar and a lower block.
_CALLS, _CALL, _SEPARATOR, _END_CALL, _END_CALLS = (
    f"<\uff5ctool {words}\uff5c>".replace(" ", "\u2581")
    for words in ("calls begin", "call begin", "sep", "call end", "calls end")
)

JSON_LIST = Dialect(
    name="json", begin="[", head=_OBJECT, tail="}", between=", ", end="]", unmarked=True
)
HERMES = Dialect(
    name="hermes",
    head=f"<tool_call>\n{_OBJECT}",
    tail="}\n</tool_call>",
    between="\n",
    signs=("<tool_call>",),
)
LFM2 = Dialect(
    name="lfm2",
    begin="<|tool_call_start|>[",
    head=f"{NAME}(",
    arguments=LiteralSyntax(booleans=("False", "True")),
    tail=")",
    between=", ",
    end="]<|tool_call_end|>",
    signs=("<|tool_list_start|>",),
)
_DEEPSEEK = Dialect(
    name="deepseek",
    begin=_CALLS,
    head=f"{_CALL}function{_SEPARATOR}{NAME}\n```json\n",
    tail=f"\n```{_END_CALL}",
    between="\n",
    end=_END_CALLS,
    signs=(_CALLS,),
    other_heads=(f"function{_SEPARATOR}{NAME}", f"{NAME}{_SEPARATOR}", NAME),
)
_MISTRAL = replace(
    JSON_LIST,
    name="mistral",
    begin="[TOOL_CALLS][",
    signs=("[TOOL_CALLS]",),
    other_heads=(f"{NAME}[ARGS]", f"{NAME}[CALL_ID]{ID}[ARGS]", NAME),
    unmarked=False,
)
# Where several have the same signs, the first is the one for templates that write no calls.
DIALECTS = (
    _DEEPSEEK,
    replace(
        _DEEPSEEK,
        name="deepseek-v3.1",
        head=f"{_CALL}{NAME}{_SEPARATOR}",
        tail=_END_CALL,
        between="",
    ),
    _MISTRAL,
    Dialect(
        name="mistral-args",
        head=f"[TOOL_CALLS]{NAME}[ARGS]",
        signs=_MISTRAL.signs,
        other_heads=_MISTRAL.other_heads,
    ),
    replace(
        JSON_LIST,
        name="granite",
        begin="<|tool_call|>[",
        signs=("<|tool_call|>",),
        other_tags=("<tool_call>", "</tool_call>"),  # the small models write either
        unmarked=False,
    ),
    Dialect(
        name="kimi",  # its templates write a call's id, and leave it to the id to hold the name
        begin="<|tool_calls_section_begin|>",
        head=f"<|tool_call_begin|>functions.{NAME}:{ID}<|tool_call_argument_begin|>",
        tail="<|tool_call_end|>",
        end="<|tool_calls_section_end|>",
        signs=("<|tool_calls_section_begin|>",),
    ),
    LFM2,
    Dialect(
        name="olmo3",
        begin="<function_calls>",
        head=f"{NAME}(",
        arguments=LiteralSyntax(),
        tail=")",
        between="\n",
        end="</function_calls>",
        signs=("<function_calls>", "<functions>"),
    ),
    HERMES,
    Dialect(
        name="llama3",
        head=f'{{"name": "{NAME}", "parameters": ',
        tail="}",
        between="; ",
        signs=("<|start_header_id|>", "ipython"),
        other_tags=("<|python_tag|>",),
        unmarked=True,
    ),
)


def call_id_for(dialect: Dialect, id: str, name: str, index: int) -> str:
    """The id of a conversation's call number `index`, in the form that the model knows."""
    if dialect.name == "kimi":
        return f"functions.{name}:{index}"
    if dialect.name.startswith("mistral") and not re.fullmatch("[A-Za-z0-9]{9}", id):
        return hashlib.sha256(id.encode(errors="replace")).hexdigest()[:9]
    return id


def new_call_id() -> str:
    """Nine letters and digits, since Mistral's templates refuse any other kind."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
