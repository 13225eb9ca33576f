"""A checkpoint's tokenizer: text to ids, and each id to its bytes."""

import re
from itertools import accumulate
from pathlib import Path

from aserve.core.errors import PromptTooLong, RequestError
from aserve.core.tokenizer_files import read_tokenizer

_CHUNK = 1 << 16  # characters; the library needs about a hundred times a text's size in memory
_CONTINUATIONS = bytes(range(0x80, 0xC0))
_BYTE_FALLBACK = re.compile("<0x([0-9A-F]{2})>")
# A byte-level vocabulary spells printable bytes as themselves, and the others from U+0100 up.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        self._inner = read_tokenizer(folder)
        added = self._inner.get_added_tokens_decoder()
        self.added: dict[str, int] = {token.content: id for id, token in added.items()}
        self.special_texts = {token.content: id for id, token in added.items() if token.special}
        self.special = frozenset(self.special_texts.values())
        self.size: int = max([self._inner.get_vocab_size(False), *(id + 1 for id in added)])
        # The ordinary tokens met so far that are whole characters. Detokenizers fill and share it.
        self.whole_texts: dict[int, str] = {}
        self._bytes: dict[int, bytes] = {}
        self._added_in: dict[tuple[str, ...], dict[str, int]] = {}

    def encode(self, text: str, *, add_special_tokens: bool, limit: int) -> list[int]:
        """The ids of `text`. One far beyond `limit` tokens is refused before it is all read."""
        if len(text) > max(_CHUNK, 2 * limit):
            self._refuse_far_beyond(text, limit)
        ids = self._encode(text, add_special_tokens)
        doubled = add_special_tokens and len(ids) > 1 and ids[0] == ids[1] in self.special
        if doubled and self._encode("", True)[:1] == ids[:1]:
            del ids[0]  # the text brought its own BOS
        return ids

    def decode(self, ids: list[int]) -> str:
        """The text of a whole sequence, special tokens included."""
        return str(self._inner.decode_batch([ids], skip_special_tokens=False)[0])

    def id_of(self, token: str) -> int | None:
        id: int | None = self._inner.token_to_id(token)
        return id

    def added_in(self, markup: tuple[str, ...]) -> dict[str, int]:
        """The added tokens that occur in a model's markup, of which there are few kinds."""
        if (found := self._added_in.get(markup)) is None:
            whole = "\0".join(markup)
            found = {token: id for token, id in self.added.items() if token in whole}
            self._added_in[markup] = found
        return found

    def drops_first_space(self, id: int) -> bool:
        """Whether the token loses its space at the start of a text, as SentencePiece's do."""
        return bool(self._inner.decode([id], False).encode() != self.bytes_of(id))

    def spelling(self, id: int) -> str:
        """A token as the vocabulary writes it."""
        return self._inner.id_to_token(id) or ""

    def bytes_of(self, id: int) -> bytes:
        """What a token adds to the text before it."""
        if (known := self._bytes.get(id)) is None:
            known = self._bytes[id] = self._find_bytes(id)
        return known

    def label(self, id: int) -> str:
        """A token's text. Part of a character is written as OpenAI does, `bytes:\\xe2\\x80`."""
        try:
            return self.bytes_of(id).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.bytes_of(id))

    def width(self, id: int) -> int:
        """How many characters begin in a token."""
        return len(self.bytes_of(id).translate(None, _CONTINUATIONS))

    def offsets(self, ids: list[int], text: str) -> list[int]:
        """Where each token begins in the text, which may lack a BOS or a first space of theirs."""
        starts = [0, *accumulate(map(self.width, ids))]
        added = max(0, starts.pop() - len(text))
        return [max(0, start - added) for start in starts]

    def _find_bytes(self, id: int) -> bytes:
        alone = self._inner.decode([id], False)
        if "\ufffd" in alone:
            spelling = self.spelling(id)
            if match := _BYTE_FALLBACK.fullmatch(spelling):
                return bytes.fromhex(match[1])
            if all(character in _BYTE_OF for character in spelling):
                return bytes(_BYTE_OF[character] for character in spelling)
        # Decoders drop the space before a text's first token, so read the token as the second.
        return bytes(self._inner.decode([id, id], False)[len(alone) :].encode())

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        try:
            # Unlike `encode`, the batch call releases the GIL.
            batch = self._inner.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        except Exception as error:  # a lone surrogate, or a word that the vocabulary lacks
            raise RequestError(f"The prompt cannot be tokenized: {error}", "prompt") from None
        ids: list[int] = batch[0].ids
        return ids

    def _refuse_far_beyond(self, text: str, limit: int) -> None:
        count = 0
        for start in range(0, len(text), _CHUNK):
            # A cut adds a few tokens at most, so this stays below the true count.
            count += len(self._encode(text[start : start + _CHUNK], False)) - 16
            if count > limit:
                raise PromptTooLong(count, limit, exact=False)
