"""Rules for tool calls in a model's own syntax, with arguments that fit each function's schema."""

import re
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any

from aserve.text.argument_syntax import LiteralSyntax, TaggedSyntax, to_json
from aserve.text.dialects import ID, NAME, Dialect
from aserve.text.lark import LarkWriter, regex
from aserve.text.schemas import Schema, standalone, target_of

_ALL_TYPES = ["string", "number", "boolean", "null", "array", "object"]
# The keywords that restrict a value and that only a JSON grammar could follow.
_JSON_ONLY = {
    "string": ("format",),
    "array": ("prefixItems", "additionalItems"),
    "object": ("patternProperties", "minProperties", "maxProperties"),
}
_JSON_LEXEME = re.compile(r'("[^"]*")')
_KEY = "/[A-Za-z_][A-Za-z0-9_-]*/"

_SINGLE_QUOTED = r"""/'([^'\\\x00-\x08\x0a-\x1f]|\\['"\\nrt])*'/"""


class Inexpressible(Exception):
    """The syntax cannot be held to a strict schema."""


def call_rules(
    lark: LarkWriter,
    dialect: Dialect,
    schemas: Mapping[str, Schema],
    strict: Container[str],
    parallel: bool,
) -> str:
    """The schemas have to be ones that llguidance compiles."""

    def one_call(name: str) -> str:
        pieces = dialect.head.replace(ID, "\0").replace(NAME, name).split("\0")
        if dialect.unmarked:  # the lexer never goes back, so it must cut this as it cuts an answer
            head = " ".join(map(lark.literal, _JSON_LEXEME.split("0".join(pieces))))
        else:
            head = " /[A-Za-z0-9]{1,16}/ ".join(map(lark.literal, pieces))
        return f"{head} {_ArgumentRules(lark, dialect, schemas[name], name in strict).arguments()}"

    call = lark.rule(f"{lark.either(map(one_call, schemas))} {lark.literal(dialect.tail)}")
    between, end = lark.literal(dialect.between), lark.literal(dialect.end)
    if dialect.between.isspace() and not dialect.end:
        end = f"{between}?"  # or a model that ends with a line break would have to call again
    more = f"({between} {call})*" if parallel else ""
    return lark.rule(f"{lark.literal(dialect.begin)} {call} {more} {end}")


class _ArgumentRules:
    def __init__(self, lark: LarkWriter, dialect: Dialect, root: Schema, strict: bool) -> None:
        self._lark = lark
        self._syntax = dialect.arguments
        self._compact = dialect.compact_json
        self._root = root
        self._strict = strict
        self._nested: dict[str, str] = {}  # by schema, so that one which holds itself ends

    def arguments(self) -> str:
        if self._syntax is None:
            return self._lark.json(self._root, not self._strict, self._compact)
        return self._lark.either(map(self._members, self._options(self._root)))

    def _members(self, schema: Schema) -> str:
        """An object's properties in order, or any keys if it lists none."""
        lark, syntax = self._lark, self._syntax
        separator = lark.literal(syntax.separator) if isinstance(syntax, LiteralSyntax) else ""
        self._check_keywords(schema, "object")
        required, extra = schema.get("required", []), schema.get("additionalProperties", True)
        listed = schema.get("properties", {})
        listed = listed | {key: extra for key in required if key not in listed}
        listed = {key: each for key, each in listed.items() if each is not False}
        if not listed and extra is not False:
            member = self._member(None, extra)
            return lark.rule(f"({member} ({separator} {member})*)?")
        in_order = isinstance(syntax, LiteralSyntax) and syntax.sorted_keys
        first = rest = '""'  # all from a key on: with nothing before it, and after another key
        for key in reversed(sorted(listed) if in_order else listed):
            member = self._member(key, listed[key])
            if key in required:
                first = lark.rule(f"{member} {rest}")
                rest = lark.rule(f"{separator} {first}")
            else:
                first = lark.rule(f"{member} {rest} | {first}")
                rest = lark.rule(f"({separator} {member})? {rest}")
        return first

    def _member(self, key: str | None, schema: Any) -> str:
        """The rule for one argument of a call. With no `key`, the argument may have any name."""
        lark, syntax = self._lark, self._syntax
        if key is not None and not key.replace("-", "_").replace(".", "_").isidentifier():
            self._give_up()  # the parser could not tell where such a key ends

        def named(before: str, after: str) -> str:
            if key is None:
                return f"{lark.literal(before)} {_KEY} {lark.literal(after)}"
            return lark.literal(before + key + after)

        if isinstance(syntax, TaggedSyntax):
            values = self._tagged_values(syntax, schema)
            return lark.either(f"{named(syntax.before_key, tag)} {value}" for tag, value in values)
        assert syntax
        return lark.rule(f"{named('', syntax.assign)} {self._literal_value(syntax, schema)}")

    def _tagged_values(self, syntax: TaggedSyntax, schema: Any) -> Iterator[tuple[str, str]]:
        """The alternatives for an argument's value, each with the markup that precedes it."""
        lark, closer = self._lark, syntax.after_value
        options = list(self._options(schema))
        strings = [option for option in options if option["type"] == "string"]
        others = [option for option in options if option["type"] != "string"]
        for option in strings:
            excluded = (closer.strip(), syntax.before_key)
            yield syntax.before_string, self._string(option, closer, excluded)
        told_apart = syntax.before_string != syntax.before_other
        if strings and others and not told_apart:
            if any(option["type"] != "null" and len(option) > 1 for option in others):
                self._give_up()  # a string that looks like another type would be read as one
            if {"type": "string"} in strings:
                return  # which covers how the others are written
        for option in others:
            yield syntax.before_other, f"{self._json(option)} {lark.literal(closer)}"
            if option == {"type": "boolean"}:  # as templates that print a Python value have it
                yield syntax.before_other, f'("True" | "False") {lark.literal(closer)}'

    def _literal_value(self, syntax: LiteralSyntax, schema: Any) -> str:
        lark = self._lark
        if (name := self._nested.get(key := to_json(schema))) is None:
            name = self._nested[key] = lark.reserve()
            values = (self._literal_option(syntax, option) for option in self._options(schema))
            lark.define(name, " | ".join(values))
        return name

    def _literal_option(self, syntax: LiteralSyntax, schema: Schema) -> str:
        lark, kind = self._lark, schema["type"]
        if kind == "boolean":
            values = [schema["const"]] if "const" in schema else [False, True]
            return lark.either(lark.literal(syntax.value(value)) for value in values)
        if syntax.quote == "'" and schema == {"type": "string"}:
            return f"{_SINGLE_QUOTED} | {self._json(schema)}"
        if not syntax.quotes_with_tag or kind not in _JSON_ONLY:
            return self._json(schema)
        if "const" in schema:
            return lark.literal(syntax.value(schema["const"]))
        if kind == "string":
            return (
                f"{lark.literal(syntax.quote)} {self._string(schema, syntax.quote, [syntax.quote])}"
            )
        if kind == "object":
            return f'"{{" {self._members(schema)} "}}"'
        self._check_keywords(schema, "array")
        items, least, most = schema.get("items"), schema.get("minItems", 0), schema.get("maxItems")
        if most == 0 or items is False:
            return '"[" "]"'
        if isinstance(items, list):
            self._give_up()
        item = self._literal_value(syntax, items)
        count = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
        more = "" if most == 1 else f"({lark.literal(syntax.separator)} {item}){count}"
        return f'"[" ({item} {more}){"" if least else "?"} "]"'

    def _string(self, schema: Schema, closer: str, excluded: Iterable[str]) -> str:
        """A string with no quotes or escapes, and the markup that closes it."""
        if "const" in schema:
            return self._lark.literal(schema["const"] + closer)
        self._check_keywords(schema, "string")
        limits = []
        if "minLength" in schema or "maxLength" in schema:
            limits.append(f"/(?s:.){{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}}/")
        if pattern := schema.get("pattern"):
            start = "" if pattern.startswith("^") else "(?s:.*)"
            closed = pattern.endswith("$") and not pattern.endswith("\\$")
            core = pattern.removeprefix("^").removesuffix("$" if closed else "")
            if "|" in core and (closed or not start):  # an anchor may bind one alternative only
                start, closed = "", True
            limits.append(regex(f"{start}(?:{core}){'' if closed else '(?s:.*)'}", "dw"))
        return self._lark.text_before(closer, excluded, limits)

    def _json(self, schema: Schema) -> str:
        return self._lark.json(standalone(schema, self._root), lenient=not self._strict)

    def _options(self, schema: Any) -> Iterator[Schema]:
        """The schema as a union of ones that have a single type each, and no enum."""
        if schema is False:
            return
        schema = schema if isinstance(schema, dict) else {}
        for key in ("$ref", "allOf", "anyOf", "oneOf", "enum"):
            if key in schema:
                rest = {name: value for name, value in schema.items() if name != key}
                for member in self._union(key, schema[key]):
                    yield from self._narrowed(member, rest)
                return
        types = schema.get("type", _ALL_TYPES)
        types = types if isinstance(types, list) else [types]
        if "const" in schema:
            types = _types_of(schema["const"], types)
        yield from (schema | {"type": name} for name in types)

    def _union(self, key: str, value: Any) -> list[Any]:
        if key == "$ref":
            if (target := target_of(value, self._root)) is None:
                self._give_up()
            return [target]
        if key == "allOf" and len(value) > 1:
            self._give_up()
            return [value[0]]
        return [{"const": each} for each in value] if key == "enum" else list(value)

    def _narrowed(self, member: Any, rest: Schema) -> Iterator[Schema]:
        for option in self._options(member):
            for other in self._options(rest):
                types = {option["type"], other["type"]}
                if len(types) == 1 or types == {"integer", "number"}:
                    if any(option[k] != other[k] for k in (option.keys() & other) - {"type"}):
                        self._give_up()
                    yield other | option | {"type": min(types)}

    def _check_keywords(self, schema: Schema, kind: str) -> None:
        if any(keyword in schema for keyword in _JSON_ONLY[kind]):
            self._give_up()

    def _give_up(self) -> None:
        """Of a function that is not strict, the keyword is merely not enforced."""
        if self._strict:
            raise Inexpressible


def _types_of(value: Any, allowed: list[str]) -> list[str]:
    own = {
        bool: ["boolean"], int: ["integer", "number"], float: ["number"], str: ["string"],
        list: ["array"], dict: ["object"],
    }.get(type(value), ["null"])  # fmt: skip
    return [name for name in own if name in allowed][:1]
