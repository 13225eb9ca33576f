"""Look into JSON schemas as clients write them. Nothing here trusts a schema to be valid."""

from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]
_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_LISTS = ("anyOf", "oneOf", "allOf")
_NESTED = (*_LISTS, "items", "prefixItems", "additionalItems", "additionalProperties")
_TYPE_NAMES = {
    bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object",
}  # fmt: skip


def forbid_undeclared_keys(schema: Schema) -> None:
    """Hold an object that lists its properties to them, unless it says what else it takes."""
    if "properties" in schema:
        schema.setdefault("additionalProperties", False)


def target_of(reference: str, root: Schema) -> Any:
    """What a reference such as `#/$defs/a` points to, or None."""
    start, *steps = unquote(reference).split("/")
    value: Any = root if start == "#" else None
    for step in steps:
        if isinstance(value, list):
            value = {str(index): each for index, each in enumerate(value)}
        key = step.replace("~1", "/").replace("~0", "~")
        value = value.get(key) if isinstance(value, dict) else None
    return value


def branches(schema: Any, root: Schema) -> Iterator[Schema]:
    """The schema, and those that apply to the same value through references and unions."""
    unvisited, seen = [schema], set()
    while unvisited:
        if isinstance(schema := unvisited.pop(), dict) and id(schema) not in seen:
            seen.add(id(schema))
            yield schema
            unvisited += _same_value(schema, root)


def _same_value(schema: Schema, root: Schema) -> list[Any]:
    members = [each for key in _LISTS if isinstance(schema.get(key), list) for each in schema[key]]
    reference = schema.get("$ref")
    return [*members, target_of(reference, root)] if isinstance(reference, str) else members


def value_types(schema: Any, root: Schema) -> set[str]:
    """The names of the types that a schema speaks of."""
    types: set[str] = set()
    for branch in branches(schema, root):
        named, values = branch.get("type"), branch.get("enum")
        types.update(str(name) for name in (named if isinstance(named, list) else [named]) if name)
        values = [branch["const"]] if "const" in branch else values
        if isinstance(values, list):
            types.update(_TYPE_NAMES.get(type(value), "null") for value in values)
    return types


def property_types(root: Schema, key: str) -> set[str]:
    types: set[str] = set()
    for branch in branches(root, root):
        listed = branch.get("properties")
        own = listed.get(key) if isinstance(listed, dict) else None
        types |= value_types(branch.get("additionalProperties") if own is None else own, root)
    return types


def transformed(schema: Any, change: Callable[[Schema], Schema]) -> Any:
    """A copy in which `change` was applied to the schema and to each one inside it."""
    if isinstance(schema, list):
        return [transformed(each, change) for each in schema]
    if not isinstance(schema, dict):
        return schema
    copy = dict(change(schema))
    for key, value in copy.items():
        if key in _NESTED:
            copy[key] = transformed(value, change)
        elif key in _MAPS and isinstance(value, dict):
            copy[key] = {name: transformed(each, change) for name, each in value.items()}
    return copy


def standalone(schema: Schema, root: Schema) -> Schema:
    """A part of `root` with the definitions that it refers to."""
    names: dict[str, str] = {}
    references: list[str] = []

    def repoint(each: Schema) -> Schema:
        each = {
            k: v for k, v in each.items() if k not in ("$defs", "definitions", "$id", "$schema")
        }
        if not isinstance(reference := each.get("$ref"), str):
            return each
        if reference not in names:
            names[reference] = str(len(references))
            references.append(reference)
        return each | {"$ref": f"#/$defs/{names[reference]}"}

    copy: Schema = transformed(schema, repoint)
    # The list grows while it is walked.
    definitions = {names[each]: transformed(target_of(each, root), repoint) for each in references}
    return copy | {"$defs": definitions} if definitions else copy


def endless_reference(root: Schema) -> str | None:
    """A reference that leads back to itself with no object or list between."""
    found: list[str] = []

    def check(schema: Schema) -> Schema:
        if isinstance(reference := schema.get("$ref"), str) and any(
            each is schema for each in branches(target_of(reference, root), root)
        ):
            found.append(reference)
        return schema

    transformed(root, check)
    return found[0] if found else None
