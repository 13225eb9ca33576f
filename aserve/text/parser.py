"""Split a chat reply into reasoning, answer and tool calls while it arrives.

The parser is a generator that reads as if it had the whole text, and yields whenever it needs
more. It decides nothing on a part of a tag, so where the text was cut cannot change the result.
"""

import json
import re
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from typing import Literal, TypeVar

from aserve.text.dialects import END_THINK, THINK, Dialect
from aserve.text.markers import MarkerScanner

T = TypeVar("T")
Reading = Generator[None, None, T]
# A `call` holds a function's name. The `arguments` after it belong to that call.
Kind = Literal["text", "reasoning", "call", "arguments"]
Part = tuple[Kind, str]

_STRUCTURE = re.compile(r'["{}\[\]]')
_IN_STRING = re.compile(r'["\\]')
_PUNCTUATION = ("[", "]", ",", ";")
_LONGEST_HEADER = 256


@dataclass(frozen=True, kw_only=True)
class Markup:
    """What to look for in one reply."""

    thinking: Literal["never", "maybe", "begun"] = "never"  # `begun`: the prompt opened the tag
    dialect: Dialect | None = None
    functions: frozenset[str] = frozenset()
    forced: bool = False  # a grammar makes the whole answer a JSON list of calls
    parallel: bool = True  # if not, calls after the first are dropped


class ReplyParser:
    def __init__(self, markup: Markup) -> None:
        self._markup = markup
        self._unread = ""
        self._ended = False
        self._parts: list[Part] = []
        self._calls = 0
        self._taken: list[str] | None = None  # what was read of a call that may yet prove none
        self._fed = 0
        self._thought_end: int | None = 0  # None while the model is thinking
        self._reading = self._reply()

    @property
    def reasoning_length(self) -> int:
        """How many of the characters fed so far are reasoning, with its tags."""
        return self._fed if self._thought_end is None else self._thought_end

    def feed(self, text: str, last: bool) -> list[Part]:
        self._unread += text
        self._fed += len(text)
        self._ended = last
        next(self._reading, None)
        parts, self._parts = self._parts, []
        return parts

    def _reply(self) -> Reading[None]:
        markup, dialect = self._markup, self._markup.dialect
        if markup.thinking != "never":
            opened = yield from self._accept([THINK])
            if opened or markup.thinking == "begun":
                self._thought_end = None
                yield from self._skip_space()
                yield from self._copy_until([END_THINK], "reasoning")
                self._thought_end = self._fed - len(self._unread)
                yield from self._skip_space()
        if dialect is None:
            yield from self._copy_until([], "text")
            return
        if markup.forced or dialect.unmarked:
            yield from self._call_run(dialect, "", marked=markup.forced)
        while opener := (yield from self._copy_until(dialect.openers, "text")):
            yield from self._call_run(dialect, opener, marked=True)

    def _call_run(self, dialect: Dialect, opener: str, marked: bool) -> Reading[None]:
        """Calls, for as long as they follow each other. What proves to be none is text."""
        self._taken, named = [opener], bool(opener)
        while True:
            skippable = dialect.openers + dialect.fillers + _PUNCTUATION
            while skipped := (yield from self._accept(skippable)):
                named = skipped in dialect.openers
                marked |= named
                self._taken = [] if self._taken is None and named else self._taken
            space = yield from self._skip_space()
            if self._unread.startswith("{"):
                self._taken = self._taken or []
                yield from self._object_call(marked)
            elif dialect.header and named:
                yield from self._header_call(dialect.header)
            elif self._taken is None:
                self._emit("text", space if self._unread else "")
                return
            if self._taken is not None:
                if not self._markup.forced:  # where it can only be a call that was cut short
                    self._emit("text", "".join(self._taken))
                self._taken = None
                return
            named = False

    def _object_call(self, marked: bool) -> Reading[None]:
        """`{"name": ..., "arguments": ...}`, in either order."""
        name: str | None = None
        arguments: list[str] = []
        streamed = False
        self._take(1)
        while (yield from self._accept(['"'])):
            key: list[str] = []
            yield from self._copy_value(key.append, quoted=True)
            if not (yield from self._accept([":"])):
                break
            yield from self._skip_space()
            is_arguments = "".join(key) in ('arguments"', 'parameters"')
            if is_arguments and name and not streamed and self._unread.startswith("{"):
                self._open_call(name)
                streamed = True
                yield from self._copy_value(lambda text: self._emit("arguments", text))
            else:
                value: list[str] = []
                yield from self._copy_value(value.append)
                if is_arguments:
                    arguments = value
                elif "".join(key) == 'name"':
                    name = _string("".join(value))
                    if not marked and name not in self._markup.functions:
                        return  # an answer that happens to be JSON
            yield from self._accept([","])
        closed = yield from self._accept(["}"])
        if name and closed and not streamed:
            written = "".join(arguments)
            self._open_call(name)
            self._emit("arguments", _string(written) or (written if written[:1] == "{" else "{}"))

    def _header_call(self, pattern: re.Pattern[str]) -> Reading[None]:
        """A name in the dialect's own markup, then the arguments."""
        while (end := self._unread.find("{", 0, _LONGEST_HEADER)) < 0:
            if self._ended or len(self._unread) >= _LONGEST_HEADER:
                return
            yield
        if match := pattern.fullmatch(self._unread[:end]):
            self._take(end)
            self._open_call(match[1])
            yield from self._copy_value(lambda text: self._emit("arguments", text))

    def _copy_value(self, write: Callable[[str], None], quoted: bool = False) -> Reading[None]:
        """One JSON value, as it was written. If `quoted`, its opening quote has been read."""
        if not quoted and not self._unread.startswith(('"', "{", "[")):
            while (yield from self._more()) and self._unread[0] not in ",}":
                write(self._take(1))
            return
        depth = 0
        while (yield from self._more()):
            found = (_IN_STRING if quoted else _STRUCTURE).search(self._unread)
            write(self._take(found.end() if found else len(self._unread)))
            if not found:
                continue
            if found[0] == "\\":
                yield from self._more()
                write(self._take(1))
            elif found[0] == '"':
                quoted = not quoted
            else:
                depth += 1 if found[0] in "{[" else -1
            if not quoted and not depth:
                return

    def _copy_until(self, markers: Iterable[str], kind: Kind) -> Reading[str]:
        """Pass text on up to a marker, which is returned, less the blanks just before it."""
        scanner, blanks = MarkerScanner(markers), ""
        while (yield from self._more()):
            text, marker, self._unread = scanner.scan(self._unread)
            if words := text.rstrip():
                self._emit(kind, blanks + words)
                blanks = ""
            blanks += text[len(words) :]
            if marker:
                return marker
        self._emit(kind, blanks + scanner.held)
        return ""

    def _accept(self, choices: Iterable[str]) -> Reading[str]:
        """Read past blanks and the first of `choices` that comes next. If none does, read none."""
        while True:
            ahead = self._unread.lstrip()
            for choice in choices:
                if ahead.startswith(choice):
                    self._take(len(self._unread) - len(ahead) + len(choice))
                    return choice
                if choice.startswith(ahead) and not self._ended:
                    break
            else:
                return ""
            yield

    def _skip_space(self) -> Reading[str]:
        while not self._unread.strip() and not self._ended:
            yield
        return self._take(len(self._unread) - len(self._unread.lstrip()))

    def _more(self) -> Reading[bool]:
        while not self._unread and not self._ended:
            yield
        return bool(self._unread)

    def _take(self, count: int) -> str:
        text, self._unread = self._unread[:count], self._unread[count:]
        if self._taken is not None:
            self._taken.append(text)
        return text

    def _open_call(self, name: str) -> None:
        self._taken = None
        self._calls += 1
        self._emit("call", name)

    def _emit(self, kind: Kind, text: str) -> None:
        surplus = self._calls > 1 and not self._markup.parallel and kind in ("call", "arguments")
        if not text or surplus:
            return
        if kind != "call" and self._parts and self._parts[-1][0] == kind:
            text = self._parts.pop()[1] + text
        self._parts.append((kind, text))


def _string(written: str) -> str | None:
    """What a JSON string says, or None for anything else."""
    try:
        # Encoding refuses half of a surrogate pair, which no reply could carry.
        return str(json.loads(written).encode().decode()) if written[:1] == '"' else None
    except ValueError:
        return None
