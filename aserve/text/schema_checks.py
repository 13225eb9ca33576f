"""Refuse a schema that cannot be enforced, or relax it until it can be."""

from collections.abc import Iterator
from typing import Any

from aserve.text.lark import LarkWriter
from aserve.text.schemas import Schema, endless_reference, forbid_undeclared_keys, transformed

MAX_SCHEMA_KEYS = 2000  # the time to compile an object grows with the square of its properties
MAX_SCHEMA_DEPTH = 1000  # llguidance recurses through references, and its stack overflows at 2,000
ANY_OBJECT: Schema = {"type": "object"}
_ANNOTATIONS = ("description", "title", "examples", "default", "$comment")
_OUTLINE = ("type", "properties", "items", "anyOf")
_TYPES = ("string", "number", "integer", "boolean", "null", "array", "object")


def shape_fault(schema: Schema) -> str | None:
    """What has to be refused before llguidance sees it, since it would crash or never finish."""
    # A path through the schema follows a reference once at most, so their depths bound it.
    depths: dict[tuple[int, str], int] = {}  # by a reference's base and its target
    unvisited: list[tuple[Any, int, int]] = [(schema, 1, 0)]
    while unvisited:
        value, depth, base = unvisited.pop()
        if isinstance(value, dict):
            if len(value) > MAX_SCHEMA_KEYS:
                return f"An object in a schema has more keys than the limit of {MAX_SCHEMA_KEYS}."
            base = id(value) if isinstance(value.get("$id", value.get("id")), str) else base
            if isinstance(target := value.get("$ref"), str):
                depths[base, target] = max(depth, depths.get((base, target), 0))
            value = value.values()
        unvisited += [(each, depth + 1, base) for each in value if isinstance(each, dict | list)]
    if (total := sum(depths.values())) > MAX_SCHEMA_DEPTH:
        return (
            f"A schema has {len(depths)} different references whose depths add up to {total}, and "
            f"the limit is {MAX_SCHEMA_DEPTH}. Write some of their definitions in place."
        )
    if reference := endless_reference(schema):
        return f"The $ref {reference[:80]!r} leads back to itself with no object or array between."
    return None


def schema_fault(schema: Schema) -> str | None:
    """Why the schema cannot be enforced, in words that name the keyword."""
    if fault := shape_fault(schema) or _compile_fault(schema):
        for pattern in _faulty_patterns(schema):
            return f"The `pattern` {pattern[:80]!r} is invalid, or looks ahead or behind."
    return fault


def parameters_of(given: Schema) -> Schema:
    """A function's parameters as a schema for its arguments."""
    schema: Schema = ANY_OBJECT | (given or {"properties": {}})
    forbid_undeclared_keys(schema)  # such an argument would break the caller
    lean: Schema = transformed(schema, lambda s: {k: s[k] for k in s if k not in _ANNOTATIONS})
    return lean


def relaxed(schema: Schema) -> Schema:
    """The most of a schema that a lenient compiler takes."""
    faulty = set(_faulty_patterns(schema))

    def without_faults(each: Schema) -> Schema:
        each = dict(each)
        if isinstance(each.get("pattern"), str) and each["pattern"] in faulty:
            del each["pattern"]
        if isinstance(keys := each.get("patternProperties"), dict) and faulty & keys.keys():
            del each["patternProperties"]
            each["additionalProperties"] = True
        if isinstance(members := each.get("anyOf"), list):  # zod's way of saying `undefined`
            each["anyOf"] = [member for member in members if member != {"not": {}}] or members
        return each

    for change in (without_faults, _outline):
        attempt: Schema = transformed(schema, change)
        if not (shape_fault(attempt) or _compile_fault(attempt, lenient=True)):
            return attempt
    return ANY_OBJECT


def _outline(schema: Schema) -> Schema:
    outline = {key: schema[key] for key in _OUTLINE if key in schema}
    if outline.get("type") not in _TYPES:
        outline.pop("type", None)
    listed, required = outline.get("properties"), schema.get("required")
    if isinstance(listed, dict) and isinstance(required, list):
        outline["required"] = [key for key in listed if key in required]
    forbid_undeclared_keys(outline)
    return outline


def patterns_in(schema: Schema) -> list[str]:
    patterns: list[Any] = []

    def collect(each: Schema) -> Schema:
        keys = each.get("patternProperties")
        patterns.extend([each.get("pattern"), *(keys if isinstance(keys, dict) else ())])
        return each

    transformed(schema, collect)
    return list({pattern: None for pattern in patterns if isinstance(pattern, str)})


def _faulty_patterns(schema: Schema) -> Iterator[str]:
    return (p for p in patterns_in(schema) if _compile_fault({"type": "string", "pattern": p}))


def _compile_fault(schema: Schema, lenient: bool = False) -> str | None:
    from llguidance import LLMatcher

    lark = LarkWriter({})
    fault = LLMatcher.validate_grammar(lark.text(lark.json(schema, lenient)))
    return reason_in(fault) if fault else None


def reason_in(fault: str) -> str:
    """llguidance's message, without its place in a grammar that the user never saw."""
    line = fault.partition("\n")[0]
    if line.endswith("regex parse error:"):  # the reason comes after a drawing
        line += " " + fault.partition("\nerror: ")[2].partition("\n")[0]
    return (line.partition("): ")[2] or line)[:300]
