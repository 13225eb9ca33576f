"""Split a chat reply into reasoning, answer and tool calls while it arrives."""

from collections.abc import Sequence

from aserve.text.calls import CallReader
from aserve.text.channels import Channels
from aserve.text.cursor import Cursor, Reading
from aserve.text.dialects import NAME
from aserve.text.markup import Kind, Markup, Part

_LONGEST_HEADER = 256


class ReplyParser:
    def __init__(self, markup: Markup) -> None:
        self._markup = markup
        self._cursor = cursor = Cursor()
        self._parts: list[Part] = []
        self._call_count = 0
        self._calls = markup.dialect and CallReader(cursor, markup, markup.dialect, self._emit)
        self._thought_edges: list[int] = []  # where reasoning starts and ends, in turn
        self._reading = self._messages(markup.channels) if markup.channels else self._reply()

    def feed(self, text: str, last: bool) -> list[Part]:
        self._cursor.feed(text, last)
        next(self._reading, None)
        parts, self._parts = self._parts, []
        return parts

    def reasoning_spans(self) -> list[tuple[int, int]]:
        """Which of the characters fed so far are reasoning, with its tags."""
        edges = [*self._thought_edges, self._cursor.end]
        return list(zip(edges[::2], edges[1::2], strict=False))

    def _reply(self) -> Reading[None]:
        markup, cursor = self._markup, self._cursor
        opening, closing = markup.think_tags
        if markup.thinking != "never":
            opened = yield from cursor.accept([opening])
            if opened or markup.thinking == "begun":
                yield from self._thought(0, [closing])
                yield from cursor.blanks()
        dialect = markup.dialect
        if dialect and (
            dialect.unmarked or markup.forced or (yield from cursor.peek(dialect.openers))
        ):
            yield from self._leading_calls(marked=markup.forced)
        yield from self._passage("text", [])

    def _messages(self, channels: Channels) -> Reading[None]:
        cursor = self._cursor
        if self._markup.continued:
            yield from self._passage("text", channels.ends)
        while (yield from cursor.ahead()):
            start = cursor.at
            if (yield from cursor.accept([channels.start, *channels.ends])):
                continue
            header = yield from self._header(channels)
            recipient = channels.recipient(header)
            if self._calls and recipient and NAME not in channels.dialect.head:
                yield from self._calls.read_body(recipient)
                yield from cursor.until(channels.ends, lambda text: self._emit("arguments", text))
            elif channels.reasoning_sign.search(header):
                yield from self._thought(start, channels.ends)
            else:
                if channels.holds_call(header):
                    yield from self._leading_calls(marked=True)
                yield from self._passage("text", channels.ends)

    def _header(self, channels: Channels) -> Reading[str]:
        """What has no header is text, which may not be held back for long."""
        cursor, start = self._cursor, self._cursor.at
        while cursor.at - start < _LONGEST_HEADER and (yield from cursor.ahead()):
            if tag := (yield from cursor.peek([*channels.header_ends, *channels.ends])):
                cursor.take(len(tag))
                if tag in channels.ends or not channels.is_header(cursor.since(start)):
                    break
                return cursor.since(start)
            cursor.take(1)
        else:
            if self._markup.forced and cursor.at == cursor.end:
                return ""  # a call that was cut short in its header
        cursor.at = start
        return ""

    def _thought(self, start: int, ends: Sequence[str]) -> Reading[None]:
        self._thought_edges.append(start)
        yield from self._cursor.blanks()
        yield from self._passage("reasoning", ends)
        self._thought_edges.append(self._cursor.at)

    def _leading_calls(self, marked: bool) -> Reading[None]:
        if self._calls:
            yield from self._calls.read(marked=marked)
            if self._markup.forced and not self._markup.channels:
                yield from self._cursor.until([])  # the start of a call that was cut short

    def _passage(self, kind: Kind, ends: Sequence[str]) -> Reading[None]:
        """Text and the calls in it, up to and past one of `ends`, less blanks before a tag."""
        markup, cursor, blanks = self._markup, self._cursor, ""
        # Under a grammar, a call anywhere else than at the answer's start was not checked.
        free = not (markup.forced or markup.constrained)
        openers = markup.dialect.openers if markup.dialect and free else ()

        def write(text: str) -> None:
            nonlocal blanks
            if words := text.rstrip():
                self._emit(kind, blanks + words)
                blanks = ""
            blanks += text[len(words) :]

        while marker := (yield from cursor.until([*ends, *openers], write)):
            if marker in ends:
                cursor.take(len(marker))
                return
            assert self._calls
            # Reasoning may speak of calls, so there only a known function is called.
            if (yield from self._calls.read(known_only=kind == "reasoning")):
                blanks = ""
            else:
                write(cursor.take(len(marker)))
        self._emit(kind, blanks)

    def _emit(self, kind: Kind, text: str) -> None:
        if not text:
            return
        self._cursor.release()
        self._call_count += kind == "call"
        if self._call_count > 1 and not self._markup.parallel and kind in ("call", "arguments"):
            return
        if kind != "call" and self._parts and self._parts[-1][0] == kind:
            text = self._parts.pop()[1] + text
        self._parts.append((kind, text))
