"""Pass on a JSON value while a model writes it, and find its end even if it is faulty."""

import re

from aserve.text.argument_syntax import to_json
from aserve.text.cursor import Cursor, Reading, Write

_ORDINARY = re.compile(r'[^"\\{}\[\]<\x00-\x1f]+')  # every tag begins with `<` or `[`
_NO_QUOTE = re.compile(r'[^"\\]*')
_UNICODE_ESCAPE = re.compile("u[0-9a-fA-F]{4}")
_NEXT_CALL = '{"name"'  # cannot stand inside a string, where its quotes would be escaped


def copy_json(cursor: Cursor, tags: tuple[str, ...], write: Write) -> Reading[None]:
    """The string, object or list at the cursor. A faulty one ends before the next of `tags`.

    A line break or a lone backslash inside a string can only mean itself, so it is escaped.
    """
    depth, quoted, checked_to = 0, False, 0
    while (yield from cursor.ahead()):
        if text := cursor.take_arrived(_ORDINARY):
            write(text)
            continue
        if cursor.at >= checked_to and (
            yield from cursor.peek((*tags, _NEXT_CALL) if quoted else tags)
        ):
            # A string may hold a tag. If it does not end well, a quote was stray or missing.
            checked_to = (yield from _end_of_string(cursor)) if quoted else 0
            if not checked_to:
                return
        character = cursor.take(1)
        if character == '"':
            quoted = not quoted
        elif not quoted:
            depth += (character in "{[") - (character in "}]")
        elif character == "\\":
            character += yield from _rest_of_escape(cursor)
        elif character < " ":
            character = to_json(character)[1:-1]
        write(character)
        if not quoted and not depth:
            return


def _rest_of_escape(cursor: Cursor) -> Reading[str]:
    following = yield from cursor.ahead()
    if following == "u" and _UNICODE_ESCAPE.match((yield from cursor.ahead(5))):
        return cursor.take(5)
    return cursor.take(len(following)) if following in '"\\/bfnrt' else "\\"


def _end_of_string(cursor: Cursor) -> Reading[int]:
    """Where the string that the cursor is in ends, if JSON goes on properly there, or else 0."""
    start = cursor.at
    yield from cursor.run(_NO_QUOTE)
    while (yield from cursor.ahead()) == "\\":
        cursor.take(len((yield from cursor.ahead(2))))
        yield from cursor.run(_NO_QUOTE)
    end = cursor.at
    proper = (yield from cursor.accept('"')) and (yield from cursor.accept(",:}]"))
    cursor.at = start
    return end if proper else 0
