"""Find stop strings and tags in text that arrives in pieces."""

from collections.abc import Iterable


class MarkerScanner:
    """Passes text on up to the first marker, and holds back whatever may be the start of one."""

    __slots__ = ("_initials", "_markers", "held")

    def __init__(self, markers: Iterable[str]) -> None:
        self._markers = tuple(markers)
        self._initials = frozenset(marker[0] for marker in self._markers)
        self.held = ""

    def scan(self, text: str) -> tuple[str, str, str]:
        """Like `str.partition`: the text that is safe, the marker if one came, and the rest."""
        if not self.held and self._initials.isdisjoint(text):
            return text, "", ""
        text = self.held + text
        # The marker that ends first wins, since that does not depend on where the text was cut.
        found = [(at + len(m), at) for m in self._markers if (at := text.find(m)) >= 0]
        if found:
            end, start = min(found)
            self.held = ""
            return text[:start], text[start:end], text[end:]
        start = self._possible_start(text)
        self.held = text[start:]
        return text[:start], "", ""

    def _possible_start(self, text: str) -> int:
        for start in range(max(0, len(text) - max(map(len, self._markers))), len(text)):
            if text[start] in self._initials:
                tail = text[start:]
                if any(marker.startswith(tail) for marker in self._markers):
                    return start
        return len(text)
