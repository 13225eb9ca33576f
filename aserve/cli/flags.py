"""Command-line flags made from a struct of options, so that each option is defined once."""

import argparse
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from aserve.core.convert import convert
from aserve.core.errors import RequestError, StartupError

S = TypeVar("S", bound=msgspec.Struct)
_ALIASES = {"tp": ["--tensor-parallel-size", "-tp"], "pp": ["--pipeline-parallel-size", "-pp"]}
_READERS = {inspect.IntType: (int, "N"), inspect.FloatType: (float, "X")}


def add_flags(parser: argparse.ArgumentParser, title: str, kind: type[msgspec.Struct]) -> None:
    group = parser.add_argument_group(title)
    struct = inspect.type_info(kind)
    assert isinstance(struct, inspect.StructType)
    for field in struct.fields:
        described, help = _unwrap(field.type)
        settings: dict[str, Any] = {}
        if isinstance(described, inspect.BoolType):
            settings["action"] = argparse.BooleanOptionalAction if field.default else "store_true"
        elif isinstance(described, inspect.LiteralType):
            settings["choices"] = values = [v for v in described.values if v is not None]
            settings["type"] = type(values[0])
        else:
            settings["type"], settings["metavar"] = _READERS.get(type(described), (str, "TEXT"))
        if field.default is not None and field.default is not False:
            help += f" Default: {field.default}."
        names = [_flag(field.name), *_ALIASES.get(field.name, [])]
        group.add_argument(*names, default=None, help=help.replace("%", "%%"), **settings)


def read_flags(arguments: argparse.Namespace, kind: type[S]) -> S:
    given = {name: getattr(arguments, name) for name in kind.__struct_fields__}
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


def _unwrap(described: inspect.Type) -> tuple[inspect.Type, str]:
    """A field's type, less its None, and its description."""
    if isinstance(described, inspect.Metadata):
        inner, help = _unwrap(described.type)
        return inner, (described.extra_json_schema or {}).get("description", help)
    if isinstance(described, inspect.UnionType):
        return _unwrap(next(t for t in described.types if not isinstance(t, inspect.NoneType)))
    return described, ""
