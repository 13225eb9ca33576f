"""Command-line flags made from a pydantic dataclass, so that each option is defined once."""

import argparse
from dataclasses import fields
from types import UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from aserve.core.convert import convert
from aserve.core.errors import RequestError, StartupError

S = TypeVar("S")
_ALIASES = {
    "tp": ["--tensor-parallel-size", "-tp"],
    "pp": ["--pipeline-parallel-size", "-pp"],
    "dp": ["--data-parallel-size", "-dp"],
}
_METAVARS = {int: "N", float: "X", str: "TEXT"}


def add_flags(parser: argparse.ArgumentParser, title: str, kind: Any) -> None:
    group = parser.add_argument_group(title)
    for name, field in kind.__pydantic_fields__.items():
        value_type, help = _value_type(field.annotation), field.description
        settings: dict[str, Any] = {}
        if value_type is bool:
            settings["action"] = argparse.BooleanOptionalAction if field.default else "store_true"
        elif get_origin(value_type) is Literal:
            settings["choices"] = get_args(value_type)
        else:
            settings["type"], settings["metavar"] = value_type, _METAVARS[value_type]
        if field.default is not None and field.default is not False:
            help += f" Default: {field.default}."
        names = [_flag(name), *_ALIASES.get(name, [])]
        group.add_argument(*names, default=None, help=help.replace("%", "%%"), **settings)


def read_flags(arguments: argparse.Namespace, kind: type[S]) -> S:
    given = {each.name: getattr(arguments, each.name) for each in fields(kind)}  # type: ignore[arg-type]
    try:
        return convert({name: value for name, value in given.items() if value is not None}, kind)
    except RequestError as error:
        name = error.param
        message = str(error).replace(name, _flag(name), 1) if name else str(error)
        raise StartupError(message) from None


def underscores_to_dashes(word: str) -> str:
    """vLLM takes `--max_model_len` too, so launch scripts are written both ways."""
    name, equals, value = word.partition("=")
    return name.replace("_", "-") + equals + value if word.startswith("--") else word


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _value_type(annotation: Any) -> Any:
    """A field's type, less its None and its constraints."""
    if get_origin(annotation) in (Annotated, Union, UnionType):
        return _value_type(get_args(annotation)[0])
    return annotation
