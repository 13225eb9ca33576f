"""Turn the literals of Python, JSON and Gemma, in any mixture, into JSON. Nothing is evaluated."""

import re

from aserve.text.argument_syntax import LiteralSyntax, to_json

_DEEPEST = 100
_BLANKS = re.compile(r"\s*")
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
_CONSTANT = re.compile("true|false|null|True|False|None")
_BARE_KEY = re.compile(r"[^:=,(){}\[\]\n]+")
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5}|.)", re.DOTALL)
_ESCAPED = dict(zip("nrtbf\\/'\"", "\n\r\t\b\f\\/'\"", strict=True))
_QUOTES = ('"""', "'''", '"', "'")
# Where quotes inside a string are not escaped, only what follows one tells that the string ends.
_AFTER_RAW_STRING = r"(?=\s*,\s*[\w.-]+=|\s*\)\s*(?:\]?\s*\Z|,?\s*[\w.-]+\())"


def read_literal(text: str) -> str | None:
    """The JSON for a text that is one literal."""
    reader = _LiteralReader(text, LiteralSyntax(), escapes=True)
    try:
        written = reader.value(1)
    except ValueError:
        return None
    return None if text[reader.at :].strip() else written


def read_keywords(
    text: str, syntax: LiteralSyntax, closer: str, escapes: bool
) -> tuple[str, int] | None:
    """A JSON object for the keyword arguments that begin `text`, and where their `closer` is."""
    reader = _LiteralReader(text, syntax, escapes or syntax.escapes)
    try:
        return reader.members(syntax.assign.strip(), closer, 0), reader.at - len(closer)
    except ValueError:
        return None


class _LiteralReader:
    """Raises `ValueError` at a fault."""

    def __init__(self, text: str, syntax: LiteralSyntax, escapes: bool) -> None:
        self.at = 0
        self._text = text
        self._syntax = syntax
        self._escapes = escapes

    def value(self, depth: int) -> str:
        if depth > _DEEPEST:
            raise ValueError
        if (string := self._string(depth)) is not None:
            return to_json(string)
        if self._skip("{"):
            return self.members(":", "}", depth + 1)
        for opener, closer in ("[]", "()"):
            if self._skip(opener):
                items: list[str] = []
                while self._has_next(closer, first=not items):
                    items.append(self.value(depth + 1))
                return f"[{', '.join(items)}]"
        if number := self._match(_NUMBER):
            return number
        if constant := self._match(_CONSTANT):
            return "null" if constant == "None" else constant.lower()
        raise ValueError

    def members(self, assign: str, closer: str, depth: int) -> str:
        members: list[str] = []
        while self._has_next(closer, first=not members):
            if (key := self._string(1)) is None:
                key = self._match(_BARE_KEY).strip()
            if not self._skip(assign):
                raise ValueError
            members.append(f"{to_json(key)}: {self.value(depth)}")
        return f"{{{', '.join(members)}}}"

    def _has_next(self, closer: str, first: bool) -> bool:
        separated = first or self._skip(",")
        if self._skip(closer):
            return False
        if not separated:
            raise ValueError
        return True

    def _string(self, depth: int) -> str | None:
        syntax = self._syntax
        if syntax.quotes_with_tag and self._skip(syntax.quote):
            return self._up_to(re.escape(syntax.quote))
        if not self._escapes and not depth and self._skip(syntax.quote):
            return self._up_to(syntax.quote + _AFTER_RAW_STRING)
        for quote in _QUOTES:
            if self._skip(quote):
                body = self._match(re.compile(rf"(?:\\.|(?!{quote})[^\\])*+", re.DOTALL))
                if not self._skip(quote):
                    raise ValueError
                halves = _ESCAPE.sub(_unescape, body).encode("utf-16", "surrogatepass")
                return halves.decode("utf-16", "surrogatepass")  # joins JSON's surrogate pairs
        return None

    def _up_to(self, pattern: str) -> str:
        if not (found := re.compile(pattern).search(self._text, self.at)):
            raise ValueError
        start, self.at = self.at, found.end()
        return self._text[start : found.start()]

    def _skip(self, expected: str) -> bool:
        self._match(_BLANKS)
        found = self._text.startswith(expected, self.at)
        self.at += len(expected) * found
        return found

    def _match(self, pattern: re.Pattern[str]) -> str:
        found = pattern.match(self._text, self.at)
        self.at = found.end() if found else self.at
        return found[0] if found else ""


def _unescape(escape: re.Match[str]) -> str:
    code = escape[1]
    return chr(int(code[1:], 16)) if len(code) > 1 else _ESCAPED.get(code, escape[0])
