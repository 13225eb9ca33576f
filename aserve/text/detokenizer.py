"""Tokens to text, one at a time, in whole characters."""

from codecs import utf_8_decode
from collections.abc import Container

from aserve.text.tokenizer import Tokenizer


class Detokenizer:
    __slots__ = ("_first", "_hidden", "_partial", "_tokenizer", "_whole_texts")

    def __init__(self, tokenizer: Tokenizer, hidden: Container[int], first: bool = False) -> None:
        """`hidden` holds the special tokens that give no text. If `first`, no text came before."""
        self._first = first
        self._tokenizer = tokenizer
        self._whole_texts = tokenizer.whole_texts
        self._hidden = hidden
        self._partial = b""  # the first bytes of a character

    def add(self, token: int) -> str:
        if self._first and token not in self._hidden:
            self._first = False
            word = self.add(token)
            marked = word.startswith(" ") and self._tokenizer.drops_first_space(token)
            return word[1:] if marked else word
        if not self._partial and (text := self._whole_texts.get(token)) is not None:
            return text
        if token in self._hidden:
            return ""
        data = self._partial + self._tokenizer.bytes_of(token)
        text, used = utf_8_decode(data, "replace", False)
        if not self._partial and used == len(data) and token not in self._tokenizer.special:
            self._whole_texts[token] = text
        self._partial = data[used:]
        return text
