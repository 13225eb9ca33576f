"""Command-line flags made from a pydantic dataclass, so that each option is defined once."""

import argparse
import json
import re
from dataclasses import fields
from decimal import Decimal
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


class _Named(argparse.Action):
    """Words of the form NAME=FOLDER, or vLLM's JSON with a `name` and a `path`."""

    def __call__(self, parser: Any, namespace: Any, values: Any, flag: str | None = None) -> None:
        named = getattr(namespace, self.dest) or {}
        for word in values:
            try:
                fields = json.loads(word) if word.startswith("{") else {}
                name, folder = (fields["name"], fields["path"]) if fields else word.split("=", 1)
            except (ValueError, KeyError):
                raise argparse.ArgumentError(self, f"{word!r} is not NAME=FOLDER") from None
            if named.setdefault(str(name), folder) != folder:
                raise argparse.ArgumentError(self, f"the name {name} is given twice")
        setattr(namespace, self.dest, named)


def count_with_suffix(text: str) -> int:
    """As in vLLM, `32k` is 32,000 and `32K` is 32,768. So with `m` and `g`."""
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgKMG])", text.strip())):
        return int(text)
    unit = (1000 if found[2].islower() else 1024) ** "_kmg".index(found[2].lower())
    return int(Decimal(found[1]) * unit)


def add_flags(parser: argparse.ArgumentParser, title: str, kind: Any) -> None:
    """A flag that the command already has keeps its meaning, and its option stays unset."""
    group = parser.add_argument_group(title)
    for name, field in kind.__pydantic_fields__.items():
        if _flag(name) in parser._option_string_actions:
            parser.set_defaults(**{name: None})
            continue
        value_type, help = _value_type(field.annotation), field.description
        settings: dict[str, Any] = {}
        if value_type is bool:
            settings["action"] = argparse.BooleanOptionalAction if field.default else "store_true"
        elif get_origin(value_type) is list:
            settings["nargs"], settings["metavar"] = "+", "TEXT"
        elif get_origin(value_type) is Literal:
            settings["choices"], settings["type"] = get_args(value_type), str.lower
        elif get_origin(value_type) is dict:
            settings |= {"action": _Named, "nargs": "+", "metavar": "NAME=FOLDER"}
        else:
            settings["type"] = _count if value_type is int else value_type
            settings["metavar"] = _METAVARS[value_type]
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


def _count(text: str) -> int:
    try:
        return count_with_suffix(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a count like 4096 or 32k") from None


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _value_type(annotation: Any) -> Any:
    """A field's type, less its None and its constraints."""
    if get_origin(annotation) in (Annotated, Union, UnionType):
        return _value_type(get_args(annotation)[0])
    return annotation
