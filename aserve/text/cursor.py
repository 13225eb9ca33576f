"""Read text that arrives in pieces as if it were all there.

Each reading method is a generator that yields until enough text has come to decide. Nothing is
decided on a part of a tag, so where the text was cut cannot change a result.
"""

import re
from collections.abc import Callable, Generator, Iterable
from functools import lru_cache
from typing import TypeVar

from aserve.text.markers import MarkerScanner

T = TypeVar("T")
Reading = Generator[None, None, T]
Write = Callable[[str], object]

_BLANKS = re.compile(r"\s*")
_WORD = re.compile(r"<[^<>]*>|<?[^\s<]+|<")


class Cursor:
    def __init__(self) -> None:
        self.at = 0  # counted from the start of the reply. Set it back to read something again.
        self.end = 0
        self.ended = False
        self._text = ""
        self._base = 0  # where `_text` begins
        self._released = 0

    def feed(self, text: str, last: bool) -> None:
        self._text = self._text[self._released - self._base :] + text
        self._base = self._released
        self.end += len(text)
        self.ended = last

    def release(self) -> None:
        """Promise never to go back before here, so that a long reply is not copied at each feed."""
        self._released = self.at

    def since(self, start: int) -> str:
        return self._text[start - self._base : self.at - self._base]

    def take(self, count: int) -> str:
        self.at += count
        return self.since(self.at - count)

    def take_arrived(self, characters: re.Pattern[str]) -> str:
        """As much of a run of characters as has come so far."""
        found = characters.match(self._text, self.at - self._base)
        return self.take(len(found[0])) if found else ""

    def ahead(self, count: int = 1) -> Reading[str]:
        """The next characters, unread. They are fewer only at the end."""
        while self.at + count > self.end and not self.ended:
            yield
        return self._next(count)

    def run(self, characters: re.Pattern[str]) -> Reading[str]:
        """Read all that matches a repeated class of characters."""
        start = self.at
        self.take_arrived(characters)
        while self.at == self.end and not self.ended:
            yield
            self.take_arrived(characters)
        return self.since(start)

    def blanks(self) -> Reading[str]:
        return self.run(_BLANKS)

    def peek(self, choices: Iterable[str]) -> Reading[str]:
        """The first of `choices` that stands right here, unread."""
        for choice in choices:
            while (here := self._next(len(choice))) != choice:
                if self.ended or not choice.startswith(here):
                    break
                yield
            else:
                return choice
        return ""

    def accept(self, choices: Iterable[str]) -> Reading[str]:
        """Read past blanks and the first of `choices` that comes next. If none does, read none."""
        start = self.at
        yield from self.blanks()
        choice = yield from self.peek(choices)
        self.at = self.at + len(choice) if choice else start
        return choice

    def phrase(self, markup: str) -> Reading[bool]:
        """Read all of `markup` or none. Models vary the blanks between its tags and words."""
        start = self.at
        for word in words(markup):
            if not (yield from self.accept([word])):
                self.at = start
                return False
        return True

    def until(self, markers: Iterable[str], write: Write = len) -> Reading[str]:
        """Pass text to `write` up to a marker, which is returned unread, or up to the end."""
        scanner, scanned = MarkerScanner(markers), self.at
        while True:
            safe, marker, _ = scanner.scan(self._text[scanned - self._base :])
            scanned = self.end
            if self.ended and not marker:
                safe += scanner.held
            self.at += len(safe)
            write(safe)
            if marker or self.ended:
                return marker
            yield

    def _next(self, count: int) -> str:
        start = self.at - self._base
        return self._text[start : start + count]


@lru_cache(maxsize=256)
def words(markup: str) -> tuple[str, ...]:
    return tuple(_WORD.findall(markup))
