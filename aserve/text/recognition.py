"""Tell a model's syntax for tool calls from its template, and check it on the template's calls."""

import json
import re
from collections.abc import Container
from dataclasses import dataclass, replace
from typing import Any

from aserve.core.errors import RequestError
from aserve.text import derivation
from aserve.text.abilities import render_turns, wants_content_parts
from aserve.text.argument_syntax import LiteralSyntax
from aserve.text.channels import CHANNEL_FORMATS, Channels
from aserve.text.derivation import ARGUMENTS, IDS, NAMES
from aserve.text.dialects import DIALECTS, HERMES, LFM2, Dialect
from aserve.text.markup import Markup
from aserve.text.parser import ReplyParser
from aserve.text.rewrites import Abilities
from aserve.text.template import ChatTemplate
from aserve.text.turns import Arguments, Call, Turn

_QUESTION, _ANSWER = "QuestionMarker", "AnswerMarker"
_NESTED = {"text": "two\nlines", "nested": {"list": [1, "2", False]}, "empty": ""}


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    dialect: Dialect
    channels: Channels | None = None
    native: bool = True  # if not, the model is taught the dialect in its prompt
    unreadable: str = ""  # calls as the template writes them, if they are not understood

    @property
    def writer(self) -> Dialect:
        return self.channels.with_headers(self.dialect) if self.channels else self.dialect


def recognize(
    template: ChatTemplate, think_tags: tuple[str, str], special_tokens: Container[str]
) -> CallFormat:
    def has_signs(dialect: Dialect) -> bool:
        return all(sign in template.source for sign in dialect.signs)

    for channels in CHANNEL_FORMATS:
        if has_signs(channels.dialect):
            return CallFormat(dialect=channels.dialect, channels=channels)
    likely = [dialect for dialect in DIALECTS if has_signs(dialect)]
    plain, nested = (_written(template, think_tags, each) for each in (ARGUMENTS, _NESTED))
    if not plain:
        likely += [LFM2] if LFM2.opening_tags[0] in special_tokens else []
        return CallFormat(dialect=likely[0]) if likely else CallFormat(dialect=HERMES, native=False)
    # A known dialect is lenient, and reads its relatives too. Prefer the one that writes the same.
    likely = [dialect for dialect in likely if dialect.arguments is None]
    likely.sort(key=lambda dialect: _squeezed(_first_call(dialect)) not in _squeezed(plain))
    if derived := derivation.derive(plain):
        if isinstance(derived.arguments, LiteralSyntax) and nested.find("empty") < nested.find(
            "text"
        ):
            derived = replace(derived, arguments=replace(derived.arguments, sorted_keys=True))
        likely.append(replace(derived, lead=_lead(template)))
    for dialect in likely:
        if _reads(dialect, plain, ARGUMENTS) and _reads(dialect, nested, _NESTED):
            return CallFormat(dialect=dialect)
    return CallFormat(dialect=HERMES, native=False, unreadable=plain)


def _written(template: ChatTemplate, think_tags: tuple[str, str], arguments: dict[str, Any]) -> str:
    """What the template has a model write for two calls, or for one if it takes no more."""
    empty_thought = re.compile("|".join(rf"\s*{re.escape(tag)}\s*" for tag in think_tags))

    def reply(turn: Turn) -> str:
        return empty_thought.sub("", _after_question(template, turn))

    opening, _, ending = reply(Turn("assistant", _ANSWER)).partition(_ANSWER)
    calls = tuple(Call(id, name, Arguments(arguments)) for id, name in zip(IDS, NAMES, strict=True))
    for some in (calls, calls[:1]):
        written = derivation.without_common_start(reply(Turn("assistant", calls=some)), opening)
        if NAMES[0] in written:
            return written.strip().removesuffix(ending.strip())
    return ""


def _lead(template: ChatTemplate) -> str:
    """The whitespace that stands before calls, and not before an answer."""
    opening = _after_question(template, Turn("assistant", _ANSWER)).partition(_ANSWER)[0]
    call = Call(IDS[0], NAMES[0], Arguments(ARGUMENTS))
    written = _after_question(template, Turn("assistant", calls=(call,))).removeprefix(opening)
    return written.removesuffix(written.lstrip())


def _after_question(template: ChatTemplate, reply: Turn) -> str:
    able = Abilities(content_parts=wants_content_parts(template))
    turns, variables = [Turn("user", _QUESTION), reply], {"add_generation_prompt": False}
    try:
        return render_turns(template, turns, able, variables).rpartition(_QUESTION)[2]
    except RequestError:
        return ""


def _reads(dialect: Dialect, written: str, arguments: dict[str, Any]) -> bool:
    schema = {"properties": {k: {"type": "string"} for k, v in arguments.items() if type(v) is str}}
    names = [name for name in NAMES if name in written]
    parser = ReplyParser(Markup(dialect=dialect, functions=dict.fromkeys(names, schema)))
    parts = parser.feed(written, last=True)
    try:
        read = [json.loads(text) for kind, text in parts if kind == "arguments"]
    except ValueError:
        return False
    called = [text for kind, text in parts if kind == "call"]
    return called == names and read == [arguments] * len(names)


def _first_call(dialect: Dialect) -> str:
    return dialect.write(NAMES[0], json.dumps(ARGUMENTS)).partition("1234567")[0]


def _squeezed(text: str) -> str:
    return "".join(text.split())
