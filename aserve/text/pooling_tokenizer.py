"""Tokenize many texts at once, and frame one text or a pair with the model's special tokens."""

from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from tokenizers import normalizers

from aserve.core.checkpoint import read_settings
from aserve.core.errors import RequestError, StartupError
from aserve.core.tokenizer_files import read_tokenizer_settings
from aserve.text.tokenizer import Tokenizer

_TEXTS_AT_ONCE = 128
_SPARE_TOKENS = 64  # a cut through a text changes only the tokens next to it
_CHARACTERS_A_TOKEN = 8  # more than usual, so that few texts are read twice
_MOST_CHARACTERS = 1 << 20  # the library needs about a hundred times a text's size in memory


class Frame(NamedTuple):
    """The special tokens around one text, or around a pair."""

    before: list[int]
    between: list[int]
    after: list[int]
    second_type: int | None = None  # where token type 1 begins, counted from the first text's end

    @property
    def size(self) -> int:
        return len(self.before) + len(self.between) + len(self.after)


class Tokenized(NamedTuple):
    ids: list[int]
    whole: bool  # false if only one end of a text that is too long was read


class PoolingTokenizer(Tokenizer):
    def __init__(self, folder: Path, *, pairs: bool, lowercase: bool) -> None:
        super().__init__(folder)
        if lowercase:
            steps = [normalizers.Lowercase(), self._inner.normalizer]
            self._inner.normalizer = normalizers.Sequence([s for s in steps if s is not None])
        settings = read_tokenizer_settings(folder)
        self.cuts_left = settings.get("truncation_side") == "left"
        self.frame = self._find_frame(pairs)
        if settings.get("add_eos_token") and not self.frame.after:
            raise StartupError(
                f"tokenizer_config.json in {folder} sets add_eos_token, but tokenizer.json adds no "
                "end token. Save the tokenizer again with the post-processor that the model needs."
            )
        # transformers gives a model token types only where the tokenizer's class or settings do.
        config = read_settings(folder / "config.json")
        kind = str(settings.get("tokenizer_class") or config["model_type"]).lower()
        usual = ["token_type_ids"] if kind.startswith(("bert", "electra")) else []
        typed = "token_type_ids" in (settings.get("model_input_names") or usual)
        if not typed or config.get("type_vocab_size", 2) < 2:
            self.frame = self.frame._replace(second_type=None)

    def encode_each(
        self, texts: list[str], limit: int, cut_left: bool, param: str
    ) -> Iterator[Tokenized]:
        """Without special tokens. Of a text far beyond `limit` tokens, only one end is read."""
        enough = limit + _SPARE_TOKENS

        def ends(some: list[str], characters: int) -> list[list[int]]:
            parts = [text[-characters:] if cut_left else text[:characters] for text in some]
            try:
                encoded = self._inner.encode_batch_fast(parts, add_special_tokens=False)
            except Exception as error:  # a lone surrogate, or a word that the vocabulary lacks
                raise RequestError(f"{param} cannot be tokenized: {error}", param) from None
            return [each.ids for each in encoded]

        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            some, first_try = texts[start : start + _TEXTS_AT_ONCE], enough * _CHARACTERS_A_TOKEN
            for text, ids in zip(some, ends(some, first_try), strict=True):
                read = first_try
                while read < len(text) and len(ids) < enough:
                    if read >= _MOST_CHARACTERS:
                        raise RequestError(
                            f"A text in {param} has only {len(ids)} tokens in {read} characters, "
                            "which is as many as are read. Shorten it.",
                            param,
                        )
                    read *= 2
                    (ids,) = ends([text], read)
                yield Tokenized(ids, read >= len(text))

    def _find_frame(self, pairs: bool) -> Frame:
        sample = self._inner.encode("a", "b" if pairs else None)
        runs = groupby(zip(sample.sequence_ids, sample.ids, strict=True), lambda each: each[0])
        parts: list[list[int]] = [[]]
        first_end = 0
        for text, run in runs:
            ids = [id for _, id in run]
            if text is None:
                parts[-1] = ids
            else:
                first_end = first_end or len(parts[0]) + len(ids)
                parts.append([])
        if len(parts) != 2 + pairs:
            raise StartupError("The post-processor in tokenizer.json is not supported.")
        second = sample.type_ids.index(1) - first_end if pairs and 1 in sample.type_ids else None
        return Frame(parts[0], parts[1] if pairs else [], parts[-1], second)
