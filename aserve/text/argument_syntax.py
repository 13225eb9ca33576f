"""The two ways, besides JSON, in which models write a call's arguments."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class TaggedSyntax:
    """Each value stands between tags: a string as it is, and anything else as JSON."""

    before_key: str
    before_string: str
    before_other: str  # differs from `before_string` if the markup tells a value's type
    after_value: str

    @property
    def markup(self) -> tuple[str, ...]:
        return self.before_key, self.before_string, self.before_other, self.after_value

    def write(self, arguments: Mapping[str, Any]) -> str:
        def value(each: Any) -> str:
            is_string = isinstance(each, str)
            return self.before_string + each if is_string else self.before_other + to_json(each)

        return "".join(
            f"{self.before_key}{key}{value(each)}{self.after_value}"
            for key, each in arguments.items()
        )


@dataclass(frozen=True, kw_only=True)
class LiteralSyntax:
    """Keyword arguments, as in Python's `city="Oslo"` or Gemma's `city:<|"|>Oslo<|"|>`."""

    assign: str = "="
    separator: str = ", "
    quote: str = '"'
    escapes: bool = True  # whether a backslash in a string begins an escape
    booleans: tuple[str, str] = ("false", "true")
    sorted_keys: bool = False

    @property
    def markup(self) -> tuple[str, ...]:
        return (self.quote,)

    @property
    def quotes_with_tag(self) -> bool:
        """If so, nested values are in this syntax too. Otherwise they are JSON."""
        return len(self.quote) > 1

    def write(self, arguments: Mapping[str, Any]) -> str:
        keys = sorted(arguments) if self.sorted_keys else arguments
        return self.separator.join(key + self.assign + self.value(arguments[key]) for key in keys)

    def value(self, value: Any) -> str:
        if isinstance(value, bool):
            return self.booleans[value]
        if isinstance(value, str) and (self.quotes_with_tag or not self.escapes):
            return self.quote + value + self.quote
        if isinstance(value, dict) and self.quotes_with_tag:
            return f"{{{self.write(value)}}}"
        if isinstance(value, list) and self.quotes_with_tag:
            return f"[{self.separator.join(map(self.value, value))}]"
        return to_json(value)


def to_json(value: Any) -> str:
    """Half of a surrogate pair stays an escape, since no reply or prompt could carry it."""
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()
