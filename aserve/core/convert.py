"""Validate what a user wrote with pydantic, and word the first fault for that user."""

import difflib
from collections.abc import Mapping
from functools import cache
from itertools import zip_longest
from typing import Annotated, Any, TypeVar, cast

import msgspec
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError
from pydantic.dataclasses import is_pydantic_dataclass
from pydantic_core import ErrorDetails, PydanticUndefined

from aserve.core.errors import RequestError

T = TypeVar("T")
_BOUNDS = {"greater_than": ">", "greater_than_equal": ">=", "less_than_equal": "<="}
# A plain `list` would make an error for each of a million faulty items.
ListOf = Annotated[list[T], Field(fail_fast=True)]


class InputModel(BaseModel):
    """The base of all that a request holds. "2" is no number, and unknown keys are dropped."""

    # Validators are built at first use, so that importing a module of models stays quick.
    model_config = ConfigDict(strict=True, defer_build=True)

    @classmethod
    def __pydantic_init_subclass__(cls, **keywords: Any) -> None:
        """pydantic deep-copies a default of `[]` or `{}`, which doubles the time to validate."""
        for field in cls.__pydantic_fields__.values():
            if field.default in ([], {}):
                field.default, field.default_factory = PydanticUndefined, type(field.default)

    def model_post_init(self, context: Any) -> None:
        """pydantic holds the GIL until it calls Python code. This call lets other threads run."""


def build_validators(model: type[BaseModel] = InputModel) -> None:
    """Build those of every model defined so far, so that no request has to wait for one."""
    for subclass in model.__subclasses__():
        subclass.model_rebuild()
        build_validators(subclass)


def convert(value: Any, kind: type[T], name: str = "", *, strict: bool = True) -> T:
    """`value` as a `kind`. `name` is what the user calls it. Unless `strict`, 2.0 and "2" are 2."""
    try:
        if is_pydantic_dataclass(kind):
            return cast(T, kind(**value))
        validate = _adapter(cast(Any, kind)).validate_python
        return cast(T, validate(value, strict=None if strict else False))
    except ValidationError as error:
        raise _first_fault(error, value, name) from None


def from_keywords(keywords: Mapping[str, Any], kind: type[T], noun: str) -> T:
    """A Python call's keywords as a `kind`. None stands for the default."""
    known = kind.__pydantic_fields__  # type: ignore[attr-defined]
    for name in keywords:
        if name not in known:
            near = difflib.get_close_matches(name, known, n=1)
            hint = f" Did you mean {near[0]}?" if near else ""
            raise RequestError(f"There is no {noun} named {name}.{hint}", name)
    given = {name: plain(value, name) for name, value in keywords.items() if value is not None}
    return convert(given, kind)


def plain(value: object, name: str) -> Any:
    """A copy of a Python value made of JSON's types alone, whatever arrays or models it holds."""
    try:
        copy = msgspec.to_builtins(value, str_keys=True, enc_hook=_unwrap)
        return _tuples_to_lists(copy)
    except (TypeError, RecursionError) as error:
        raise RequestError(f"Invalid {name}: {error}.", name) from None


def _tuples_to_lists(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _tuples_to_lists(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [each if type(each) is int else _tuples_to_lists(each) for each in value]
    return value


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


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    is_model = isinstance(kind, type) and issubclass(kind, BaseModel)
    return TypeAdapter(kind, config=None if is_model else ConfigDict(strict=True))


def _first_fault(error: ValidationError, value: object, name: str) -> RequestError:
    faults = [(_place(each, value), each) for each in error.errors(include_url=False)]
    # A union reports a fault for each of its members. The one that got furthest is the one meant.
    place, fault = max(
        (each for each in faults if each[0][:1] == faults[0][0][:1]),
        key=lambda each: (len(each[0]), not each[1]["type"].endswith(("_type", "literal_error"))),
    )
    if isinstance(cause := fault.get("ctx", {}).get("error"), RequestError):
        return cause  # a validator of ours has worded it
    param = (name + "".join(place)).lstrip(".")
    reason = fault["msg"].removeprefix("Value error, ")
    if fault["type"] == "missing":
        if not param:
            return RequestError(f"{fault['loc'][-1]} is required.", str(fault["loc"][-1]))
        reason = f"`{fault['loc'][-1]}` is required"
    elif sign := _BOUNDS.get(fault["type"]):
        (bound,) = fault["ctx"].values()
        reason = f"Expected `{type(bound).__name__}` {sign} {bound}"
    elif fault["type"] == "model_type":
        reason = "Input should be an object"  # pydantic would name a class of ours
    subject = f"Invalid {param}: " if param else ""  # a rule over several fields names them
    return RequestError(f"{subject}{reason[:300]}.", param or None)


def _place(fault: ErrorDetails, value: Any) -> list[str]:
    """The steps from `value` to the fault, less pydantic's labels for the members of unions."""
    steps = []
    for key, following in zip_longest(fault["loc"], fault["loc"][1:]):
        if isinstance(value, list) and isinstance(key, int):
            steps.append(f"[{key}]")
            value = value[key]
        # A member's tag may also be the name of its field, and then stands twice.
        elif isinstance(value, dict) and key in value and not key == following == value.get("type"):
            steps.append(f".{key}" if str(key).isidentifier() else "[...]")
            value = value[key]
    return steps
