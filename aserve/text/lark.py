"""Write a grammar in llguidance's variant of Lark."""

import json
import re
from collections.abc import Iterable, Mapping

from aserve.text.schemas import Schema

ANY_TEXT = "/(?s:.*)/"
# Left free, a model can pad with blanks until the token limit.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class LarkWriter:
    """Methods return an expression, and define the rules that it needs."""

    def __init__(self, special_tokens: Mapping[str, int]) -> None:
        """llguidance lets no text match one of `special_tokens`: it has to be named by its id."""
        self._tokens = special_tokens
        longest_first = sorted(special_tokens, key=len, reverse=True)
        self._token = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._lines: list[str] = []
        self._names: dict[str, str] = {}  # by their definitions
        self._count = 0

    def text(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def reserve(self) -> str:
        """The name of a rule that can be used before it is defined."""
        self._count += 1
        return f"r{self._count}"

    def define(self, name: str, expression: str) -> str:
        self._lines.append(f"{name}: {expression}")
        return name

    def rule(self, expression: str) -> str:
        if expression not in self._names:
            self._names[expression] = self.define(self.reserve(), expression)
        return self._names[expression]

    def terminal(self, expression: str) -> str:
        if (key := f"terminal {expression}") not in self._names:
            self._names[key] = self.define(self.reserve().upper(), expression)
        return self._names[key]

    def either(self, expressions: Iterable[str]) -> str:
        return self.rule(" | ".join(expressions))

    def literal(self, text: str) -> str:
        pieces = filter(None, self._token.split(text))
        written = (f"<[{self._tokens[p]}]>" if p in self._tokens else quoted(p) for p in pieces)
        return " ".join(written) or '""'

    def text_before(self, closer: str, excluded: Iterable[str], limits: Iterable[str] = ()) -> str:
        """Text that matches all `limits` and holds none of `excluded`, then `closer`."""
        holding = (f"~({ANY_TEXT} {quoted(each)} {ANY_TEXT})" for each in excluded)
        body = self.terminal(" & ".join([ANY_TEXT, *limits, *holding]))
        # The lexer is greedy and never goes back, so the closer's text has to be in one terminal.
        start = self._token.split(closer)[0]
        return f"{self.terminal(f'{body} {quoted(start)}')} {self.literal(closer[len(start) :])}"

    def json(self, schema: Schema, lenient: bool = False, compact: bool = False) -> str:
        """If `lenient`, keywords and formats that llguidance lacks are ignored."""
        # `oneOf` is how pydantic writes a tagged union, whose members exclude each other.
        options = _LAYOUT | {"coerce_one_of": True, "lenient": lenient}
        options |= {"item_separator": ",", "key_separator": ":"} if compact else {}
        return self.rule(
            "%json " + json.dumps(schema | {"x-guidance": options}, ensure_ascii=False)
        )


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def regex(pattern: str, ascii_classes: str = "") -> str:
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(pattern, ascii_classes)}/" if pattern else '""'
