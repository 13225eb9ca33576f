"""The formats that a reply can be held to, written as llguidance grammars."""

import json
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from aserve.core.convert import InputModel, ListOf
from aserve.core.errors import RequestError
from aserve.text.chat import Function
from aserve.text.dialects import END_THINK, THINK
from aserve.text.parser import Markup
from aserve.text.tokenizer import Tokenizer

MAX_GRAMMAR_CHARACTERS = 1 << 18
MAX_SCHEMA_KEYS = 2000  # the time to compile an object grows with the square of its properties
MAX_SCHEMA_DEPTH = 1000  # llguidance recurses through references, and its stack overflows at 2,000
# Left free, a model can pad with blanks until the token limit.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class JsonSchema(InputModel):
    definition: dict[str, Any] = Field(alias="schema")  # `schema` is a method of every model


class TextFormat(InputModel):
    type: Literal["text"] = "text"


class ObjectFormat(InputModel):
    type: Literal["json_object"]


class SchemaFormat(InputModel):
    type: Literal["json_schema"]
    json_schema: JsonSchema


class RegexFormat(InputModel):
    type: Literal["regex"]
    regex: str


class ChoiceFormat(InputModel):
    type: Literal["choice"]
    choices: Annotated[ListOf[str], Field(min_length=1)]


class GrammarFormat(InputModel):
    type: Literal["grammar"]
    grammar: str  # in GBNF or in Lark


ResponseFormat = Annotated[
    TextFormat | ObjectFormat | SchemaFormat | RegexFormat | ChoiceFormat | GrammarFormat,
    Field(discriminator="type"),
]


def format_rules(wanted: ResponseFormat) -> str | None:
    """Lark rules whose `answer` is a reply in that format."""
    match wanted:
        case ObjectFormat():
            return f"answer: {_json({'type': 'object'})}"
        case SchemaFormat():
            return f"answer: {_json(wanted.json_schema.definition)}"
        case RegexFormat():
            from llguidance import regex_to_lark

            return f"answer: /{regex_to_lark(wanted.regex, '')}/" if wanted.regex else 'answer: ""'
        case ChoiceFormat():
            choices = (json.dumps(choice, ensure_ascii=False) for choice in wanted.choices)
            return f"answer: CHOICE\nCHOICE: {' | '.join(choices)}"
        case GrammarFormat():
            return f"answer: %lark {{\n{_as_lark(wanted.grammar)}\n}}"
    return None


def _as_lark(grammar: str) -> str:
    from llguidance.gbnf_to_lark import any_to_lark

    try:
        return any_to_lark(grammar[: MAX_GRAMMAR_CHARACTERS + 1])
    except Exception as error:  # the converter raises nothing more specific
        raise RequestError(f"Invalid grammar: {error!s:.300}", "response_format") from None


def forbid_undeclared_keys(schema: dict[str, Any]) -> None:
    """Hold an object that lists its properties to them, unless it says what else it takes."""
    if "properties" in schema:
        schema.setdefault("additionalProperties", False)


def call_rules(functions: Sequence[Function], parallel: bool) -> str:
    """Lark rules whose `answer` is a JSON list of calls."""
    rules = ['answer: "[" call (", " call)* "]"' if parallel else 'answer: "[" call "]"']
    rules.append("call: " + " | ".join(f"call{index}" for index in range(len(functions))))
    for index, function in enumerate(functions):
        schema = {"type": "object", **(function.parameters or {"properties": {}})}
        forbid_undeclared_keys(schema)  # such an argument would break the caller
        opening = json.dumps(f'{{"name": "{function.name}", "arguments": ', ensure_ascii=False)
        rules.append(f'call{index}: {opening} arguments{index} "}}"')
        rules.append(f"arguments{index}: {_json(schema)}")
    return "\n".join(rules)


def thinking_rules(markup: Markup | None, tokenizer: Tokenizer) -> str | None:
    """Rules that leave a reasoning model free to think before its `answer`, if it can be."""
    opening, closing = tokenizer.added.get(THINK), tokenizer.added.get(END_THINK)
    if markup is None or markup.thinking == "never" or opening is None or closing is None:
        return None
    thought = f"THOUGHT <[{closing}]> GAP?"
    start = thought if markup.thinking == "begun" else f"(<[{opening}]> {thought})?"
    return f"start: {start} answer\nTHOUGHT: /(?s:.*)/\nGAP: /\\n{{1,2}}/"


def build_grammar(rules: str, start: str | None, param: str) -> str:
    """Check the rules by compiling them, which takes a while and releases the GIL."""
    from llguidance import LLMatcher

    if len(rules) > MAX_GRAMMAR_CHARACTERS:
        raise RequestError(
            f"{param} makes a grammar of {len(rules)} characters, and the limit is "
            f"{MAX_GRAMMAR_CHARACTERS}.",
            param,
        )
    grammar = LLMatcher.grammar_from_lark(f"{start or 'start: answer'}\n{rules}")
    if fault := LLMatcher.validate_grammar(grammar):
        reason = fault.partition("\n")[0].partition("): ")[2] or fault
        raise RequestError(f"Invalid {param}: {reason[:300]}", param)
    return grammar


def _json(schema: dict[str, Any]) -> str:
    _check_shape(schema)
    # `oneOf` is how pydantic writes a tagged union, whose members exclude each other.
    options = _LAYOUT | {"coerce_one_of": True}
    return "%json " + json.dumps(schema | {"x-guidance": options}, ensure_ascii=False)


def _check_shape(schema: dict[str, Any]) -> None:
    """A path through the schema follows a reference once at most, so their depths bound it."""
    depths: dict[tuple[int, str], int] = {}  # by a reference's base and its target
    unvisited: list[tuple[Any, int, int]] = [(schema, 1, 0)]
    while unvisited:
        value, depth, base = unvisited.pop()
        if isinstance(value, dict):
            if len(value) > MAX_SCHEMA_KEYS:
                raise RequestError(
                    f"An object in a schema has more keys than the limit of {MAX_SCHEMA_KEYS}."
                )
            base = id(value) if isinstance(value.get("$id", value.get("id")), str) else base
            if isinstance(target := value.get("$ref"), str):
                depths[base, target] = max(depth, depths.get((base, target), 0))
            value = value.values()
        unvisited += [(each, depth + 1, base) for each in value if isinstance(each, dict | list)]
    if (total := sum(depths.values())) > MAX_SCHEMA_DEPTH:
        raise RequestError(
            f"A schema has {len(depths)} different references whose depths add up to {total}, and "
            f"the limit is {MAX_SCHEMA_DEPTH}. Write some of their definitions in place."
        )
