"""Turn arguments that stand between tags into JSON, typed by the function's schema."""

import re
from collections.abc import Set
from typing import Any

from aserve.text.argument_syntax import TaggedSyntax, to_json
from aserve.text.cursor import Cursor, Reading, Write
from aserve.text.literals import read_literal
from aserve.text.schemas import property_types

_TYPE_BY_INITIAL = {"{": "object", "[": "array", "t": "boolean", "f": "boolean", "n": "null"}


def copy_tagged(
    cursor: Cursor,
    syntax: TaggedSyntax,
    schema: dict[str, Any],
    ends: tuple[str, ...],
    write: Write,
) -> Reading[None]:
    """`ends` are the tags that close a call. Strings are passed on while they are written."""
    write("{")
    separator = ""
    while argument := (yield from _key(cursor, syntax)):
        key, marked_as_string = argument
        types = property_types(schema, key)
        if marked_as_string and (not types or "string" in types):
            types = {"string"}
        write(f"{separator}{to_json(key)}: ")
        separator = ", "
        if types == {"string"}:
            write('"')
            whole = yield from _value(cursor, syntax, ends, lambda text: write(to_json(text)[1:-1]))
            write('"' if whole else "")
        else:
            pieces: list[str] = []
            whole = yield from _value(cursor, syntax, ends, pieces.append)
            write(_typed("".join(pieces), types) if whole else to_json("".join(pieces))[:-1])
        if not whole:
            return  # and the JSON is as unfinished as the call
    write("}")


def _key(cursor: Cursor, syntax: TaggedSyntax) -> Reading[tuple[str, bool] | None]:
    """Read up to a value. Returns its key, and whether the markup says that it is a string."""
    start = cursor.at
    if (yield from cursor.phrase(syntax.before_key)):
        key = yield from cursor.run(re.compile(f"[^\n<{re.escape(syntax.before_string[0])}]*"))
        for markup in (syntax.before_other, syntax.before_string):
            if (yield from cursor.phrase(markup)):
                cursor.take(len((yield from cursor.peek([markup[len(markup.rstrip()) :]]))))
                return key.strip(), markup != syntax.before_other
    cursor.at = start
    return None


def _value(
    cursor: Cursor, syntax: TaggedSyntax, ends: tuple[str, ...], write: Write
) -> Reading[bool]:
    """Returns whether the value ended. It may hold any tag, so what follows one decides."""
    closer = syntax.after_value.strip()
    padding = syntax.after_value.partition(closer)[0]
    closers = (padding + closer, closer)
    markers = (*closers, *(padding + end for end in ends), *ends)
    while marker := (yield from cursor.until(markers, write)):
        start = cursor.at
        if marker in closers:
            cursor.take(len(marker))
            yield from cursor.blanks()
            last = not (yield from cursor.ahead())
            if last or (yield from cursor.peek([syntax.before_key, *ends])):
                return True
        elif (yield from cursor.until([*closers, syntax.before_key])) not in closers:
            cursor.at = start  # the model closed the call and not the value
            return True
        else:
            write(cursor.since(start))
            continue
        cursor.at = start
        write(cursor.take(len(marker)))
    return False


def _typed(text: str, types: Set[str]) -> str:
    """`text` as a value of one of the types, or of any if there are none. Else it is a string."""
    written = read_literal(text)
    if written is None or written.startswith('"'):
        return to_json(text)
    kind = _TYPE_BY_INITIAL.get(
        written[0], "integer" if written.lstrip("-").isdigit() else "number"
    )
    fits = kind in types or (kind == "integer" and "number" in types)
    return written if fits or "string" not in types else to_json(text)
