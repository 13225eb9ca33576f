"""Read the tool calls in a reply, in any dialect. What proves to be no call is left unread."""

import json
import re
from collections.abc import Callable

from aserve.text.argument_syntax import LiteralSyntax
from aserve.text.cursor import Cursor, Reading, words
from aserve.text.dialects import ID, NAME, Dialect
from aserve.text.json_arguments import copy_json
from aserve.text.literals import read_keywords
from aserve.text.markup import Kind, Markup
from aserve.text.tagged_arguments import copy_tagged

_NAME = re.compile(r"[\w.-]*")
_SCALAR = re.compile(r"[\w.+-]*")
_PLACEHOLDER = re.compile(f"({re.escape(NAME)}|{re.escape(ID)})")
_NAME_KEYS = ("name", "tool_name")
_ARGUMENT_KEYS = ("arguments", "parameters", "args")
_OTHER_KEYS = ("type", "id", "tool_call_id")
# Each bounds the work of reading ahead, which a reply of nothing but tags would repeat at each one.
_MOST_LEADING_TAGS = 8
_MOST_QUOTED_TAGS = 8


class CallReader:
    def __init__(
        self, cursor: Cursor, markup: Markup, dialect: Dialect, emit: Callable[[Kind, str], None]
    ) -> None:
        self._cursor = cursor
        self._markup = markup
        self._dialect = dialect
        self._emit = emit
        self._ends = (*dialect.closing_tags, *(markup.channels.ends if markup.channels else ()))

    def read(self, *, marked: bool = False, known_only: bool = False) -> Reading[bool]:
        """Calls, for as long as they follow each other. Returns whether there was one.

        A call is `marked` by a tag or a header. Without either, it may be an answer that looks
        like one, so it has to name a known function and to have arguments.
        """
        cursor, dialect = self._cursor, self._dialect
        called = listed = False
        while True:
            start, opens_list = cursor.at, False
            skippable = (*dialect.opening_tags, "[", *((",", ";") if called else ()))
            for _ in range(_MOST_LEADING_TAGS):
                if not (skipped := (yield from cursor.accept(skippable))):
                    break
                marked |= skipped in dialect.opening_tags
                opens_list |= skipped == "["
            yield from cursor.blanks()
            if not (yield from self._call(marked and not known_only)):
                cursor.at = start
                break
            called, listed = True, listed or opens_list
            if (listed and (yield from cursor.accept("]"))) or (
                dialect.end and (yield from cursor.phrase(dialect.end))
            ):
                listed = marked = False
            while (yield from cursor.accept(dialect.closing_tags)):
                marked = False
        if called:
            yield from cursor.blanks()
            if (yield from cursor.ahead()):  # blanks after the last call are no answer
                cursor.at = start
        return called

    def read_body(self, name: str) -> Reading[None]:
        """A call whose name stood in a message's header."""
        self._emit("call", name)
        yield from self._cursor.blanks()
        following = yield from self._cursor.ahead()
        if not following or (yield from self._cursor.peek(self._ends)):
            self._write("{}")
        elif following == "{":
            yield from self._copy_json(self._write)

    def _call(self, marked: bool) -> Reading[bool]:
        cursor, start = self._cursor, self._cursor.at
        if (yield from self._object_call(marked)):
            return True
        for head in self._dialect.heads:
            cursor.at = start
            name = yield from self._head(head)
            known = marked or name in self._markup.functions
            if name and known and (yield from self._arguments(name)):
                for word in words(self._dialect.tail):
                    if word not in self._dialect.closing_tags:
                        yield from cursor.accept([word])
                return True
        return False

    def _head(self, head: str) -> Reading[str]:
        name = ""
        for piece in _PLACEHOLDER.split(head):
            if piece in (NAME, ID):
                yield from self._cursor.blanks()
                read = yield from self._cursor.run(_NAME)
                name = read if piece == NAME else name
            elif not (yield from self._cursor.phrase(piece)):
                return ""
        return name

    def _arguments(self, name: str) -> Reading[bool]:
        cursor, syntax = self._cursor, self._dialect.arguments
        if isinstance(syntax, LiteralSyntax):
            return (yield from self._keywords(name, syntax))
        yield from cursor.blanks()
        if not (yield from cursor.peek([syntax.before_key, *self._ends] if syntax else "{")):
            return False
        self._emit("call", name)
        if syntax:
            schema = self._markup.functions.get(name, {})
            yield from copy_tagged(cursor, syntax, schema, self._ends, self._write)
        else:
            yield from self._copy_json(self._write)
        return True

    def _keywords(self, name: str, syntax: LiteralSyntax) -> Reading[bool]:
        """They are read whole, up to a closing tag that does not stand inside a string."""
        cursor, dialect, start = self._cursor, self._dialect, self._cursor.at
        constrained = self._markup.constrained  # so strings are JSON's
        for _ in range(_MOST_QUOTED_TAGS):
            tag = yield from cursor.until(self._ends)
            if read := read_keywords(cursor.since(start), syntax, dialect.tail[0], constrained):
                cursor.at = start + read[1]
                self._emit("call", name)
                self._write(read[0])
                return True
            if not cursor.take(len(tag)):
                break
        if self._markup.forced:  # it was cut short
            written = cursor.since(start)
            self._emit("call", name)
            self._write("{" + written)
        return self._markup.forced

    def _object_call(self, marked: bool) -> Reading[bool]:
        """`{"name": ..., "arguments": ...}`, in either order."""
        cursor = self._cursor
        name: str | None = None
        arguments: str | None = None
        if not (yield from cursor.accept(["{"])):
            return False
        while key := (yield from self._key((*_NAME_KEYS, *_ARGUMENT_KEYS, *_OTHER_KEYS))):
            if key in _ARGUMENT_KEYS and arguments is not None:
                return False
            if key in _ARGUMENT_KEYS and name and (yield from cursor.ahead()) == "{":
                self._emit("call", name)
                yield from self._copy_json(self._write)
                while (yield from self._key(_OTHER_KEYS)):
                    yield from self._value()
                yield from cursor.accept(["}"])
                return True
            value = yield from self._value()
            if key in _ARGUMENT_KEYS:
                arguments = value
            elif key in _NAME_KEYS:
                name = _string(value)
                if not marked and name not in self._markup.functions:
                    return False
        yield from cursor.accept([","])
        if not (name and (marked or arguments) and (yield from cursor.accept(["}"]))):
            return False
        self._emit("call", name)
        empty = arguments in (None, "", "null", '""')
        self._write("{}" if empty or not arguments else _string(arguments) or arguments)
        return True

    def _key(self, keys: tuple[str, ...]) -> Reading[str]:
        """Read up to the value of the object's next member, if its key is one of these."""
        cursor, start = self._cursor, self._cursor.at
        yield from cursor.accept([","])
        key = yield from cursor.accept(f'"{key}"' for key in keys)
        if key and (yield from cursor.accept([":"])):
            yield from cursor.blanks()
            return key[1:-1]
        cursor.at = start
        return ""

    def _value(self) -> Reading[str]:
        if not (yield from self._cursor.peek('"{[')):
            return (yield from self._cursor.run(_SCALAR))
        pieces: list[str] = []
        yield from self._copy_json(pieces.append)
        return "".join(pieces)

    def _copy_json(self, write: Callable[[str], object]) -> Reading[None]:
        return copy_json(self._cursor, (*self._dialect.opening_tags, *self._ends), write)

    def _write(self, text: str) -> None:
        self._emit("arguments", text)


def _string(written: str) -> str | None:
    """What a JSON string says, or None for anything else."""
    try:
        # Encoding refuses half of a surrogate pair, which no reply could carry.
        return str(json.loads(written).encode().decode()) if written[:1] == '"' else None
    except ValueError:
        return None
