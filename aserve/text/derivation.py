"""Derive a dialect from what a template writes for known calls."""

import json
import re
from dataclasses import replace
from itertools import takewhile

from aserve.text.argument_syntax import LiteralSyntax, TaggedSyntax
from aserve.text.dialects import ID, NAME, TAG, Dialect

NAMES = ("firstfunction", "secondfunction")
IDS = ("abcdefgh1", "abcdefgh2")
# The keys are in order, so that a template which sorts them changes nothing.
ARGUMENTS = {"akey": "Some\\Value", "bkey": 1234567, "ckey": True}

_ATOM = re.compile(rf"{TAG.pattern}|.", re.DOTALL)
_PAIRS = re.compile(r"(.*?)akey(.*?)Some(\\+)Value(.*?)bkey(.*?)1234567.*?ckey.*?([Tt]rue)", re.S)
_CLOSING = re.compile(rf"(?:\s|[^\w<\[]|(?=</|\[/|<[^<>]*(?i:end)|<\w+\|>)(?:{TAG.pattern}))*")


def derive(written: str) -> Dialect | None:
    """`written` is a call of each of NAMES, or of the first alone, with ARGUMENTS."""
    for id in IDS:
        written = written.replace(id, ID)
    before, _, rest = written.partition(NAMES[0])
    first = _arguments(rest)
    if first is None:
        return None
    after_name, syntax, rest = first
    gap, _, second = rest.partition(NAMES[1])
    if not second:
        dialect = Dialect(name="", head=before + NAME + after_name, tail=_closing(rest))
    elif last := _arguments(second):
        ending = _closing(last[2])
        start = _common_end(before, gap).lstrip()
        tail = _common_start(gap.removesuffix(start), ending)
        dialect = Dialect(
            name="",
            begin=before.removesuffix(start),
            head=start + NAME + after_name,
            tail=tail,
            between=gap.removesuffix(start).removeprefix(tail),
            end=ending.removeprefix(tail),
        )
    else:
        return None
    dialect = replace(dialect, compact_json='"bkey":1' in written)
    kind = {TaggedSyntax: "tagged", LiteralSyntax: "keywords"}.get(type(syntax), "json")
    if kind == "keywords" and not dialect.tail:
        return None
    return replace(
        dialect, name=f"derived-{kind}", arguments=syntax, unmarked=not dialect.opening_tags
    )


def _arguments(text: str) -> tuple[str, TaggedSyntax | LiteralSyntax | None, str] | None:
    """What stands before the arguments, their syntax, and what stands after them."""
    if not (found := _PAIRS.match(text)):
        return None
    before, to_string, backslashes, to_key, to_number, true = found.groups()
    after = text[found.end() :]
    start = before.rfind("{")
    try:
        if start >= 0 and (read := json.JSONDecoder().raw_decode(text, start))[0] == ARGUMENTS:
            return text[:start], None, text[read[1] :]
    except ValueError:
        pass
    quote = to_string.removeprefix(to_number)
    if quote and quote != to_string and to_key.startswith(quote):
        literals = LiteralSyntax(
            assign=to_number,
            separator=to_key.removeprefix(quote),
            quote=quote,
            escapes=len(backslashes) > 1,
            booleans=("False", "True") if true == "True" else ("false", "true"),
        )
        return before, literals, after
    before_key = _common_end(before, to_key)
    before_key = before_key[before_key.find("<") :] if "<" in before_key else before_key.lstrip()
    after_value = to_key.removesuffix(before_key)
    if not (before_key and to_string and after_value.strip() and after_value.strip() in after):
        return None
    tagged = TaggedSyntax(
        before_key=before_key,
        before_string=to_string,
        before_other=to_number,
        after_value=after_value,
    )
    closed = after_value if after.startswith(after_value) else after_value.rstrip()
    return before.removesuffix(before_key), tagged, after.removeprefix(closed)


def _closing(text: str) -> str:
    """Without the tag that some templates add for the tool's result, which is a stop token."""
    found = _CLOSING.match(text)
    return found[0] if found else ""


def _common_start(one: str, other: str) -> str:
    """Never a part of a tag."""
    return "".join(_shared(_ATOM.findall(one), _ATOM.findall(other)))


def _common_end(one: str, other: str) -> str:
    return "".join(_shared(_ATOM.findall(one)[::-1], _ATOM.findall(other)[::-1])[::-1])


def _shared(one: list[str], other: list[str]) -> list[str]:
    return [a for a, _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))]


def without_common_start(text: str, other: str) -> str:
    return text.removeprefix(_common_start(text, other))
