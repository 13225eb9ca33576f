"""Check what a user wrote against a struct, and word the first fault for that user."""

import difflib
import re
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec

from aserve.core.errors import RequestError

T = TypeVar("T")
S = TypeVar("S", bound=msgspec.Struct)


def convert(value: object, kind: type[T], name: str = "", *, strict: bool = True) -> T:
    """`value` as a `kind`. `name` is what the user calls it. Unless `strict`, 2.0 and "2" are 2."""
    try:
        return msgspec.convert(value, kind, strict=strict, str_keys=True)
    except msgspec.ValidationError as error:
        fault, _, place = str(error).partition(" - at ")
        param = (name + place.rpartition("`$")[2].rstrip("`")).lstrip(".")
        if not param and (missing := re.search("missing required field `(.+)`", fault)):
            raise RequestError(f"{missing[1]} is required.", missing[1]) from None
        subject = f"Invalid {param}: " if param else ""  # a rule over several fields names them
        raise RequestError(f"{subject}{fault[:200]}.", param or None) from None


def from_keywords(keywords: Mapping[str, Any], kind: type[S], noun: str) -> S:
    """A Python call's keywords as a `kind`. None stands for the default."""
    for name in keywords:
        if name not in kind.__struct_fields__:
            near = difflib.get_close_matches(name, kind.__struct_fields__, n=1)
            hint = f" Did you mean {near[0]}?" if near else ""
            raise RequestError(f"There is no {noun} named {name}.{hint}", name)
    given = {name: plain(value, name) for name, value in keywords.items() if value is not None}
    return convert(given, kind)


def plain(value: object, name: str) -> Any:
    """A copy of a Python value made of JSON's types alone, whatever arrays or models it holds."""
    try:
        return msgspec.to_builtins(value, str_keys=True, enc_hook=_unwrap)
    except (TypeError, RecursionError) as error:
        raise RequestError(f"Invalid {name}: {error}.", name) from None


def _unwrap(value: Any) -> Any:
    if hasattr(value, "tolist"):  # numpy and torch
        return value.tolist()
    if hasattr(value, "model_dump"):  # pydantic, as in the messages of the openai package
        return value.model_dump(exclude_none=True)
    if hasattr(value, "__fspath__"):
        return value.__fspath__()
    if isinstance(value, range):
        return list(value)
    raise TypeError(f"a {type(value).__name__} cannot be used here")
