"""The most likely tokens at each position of a prompt or reply, held compactly."""

from collections.abc import Iterable, Iterator

from msgspec import msgpack

from aserve.core.steps import Alternatives

_decode = msgpack.Decoder(Alternatives).decode


class PackedAlternatives:
    """A list of `Alternatives`. As tuples they would take eight times the memory."""

    __slots__ = ("_positions",)

    def __init__(self, positions: Iterable[Alternatives] = ()) -> None:
        self._positions = [*map(msgpack.encode, positions)]

    def append(self, alternatives: Alternatives) -> None:
        self._positions.append(msgpack.encode(alternatives))

    def replace_from(self, start: int, positions: Iterable[Alternatives]) -> None:
        self._positions[start:] = map(msgpack.encode, positions)

    def at(self, position: int) -> Alternatives:
        """Empty if none were asked for."""
        return _decode(self._positions[position]) if self._positions else []

    def __iter__(self) -> Iterator[Alternatives]:
        return map(_decode, self._positions)
