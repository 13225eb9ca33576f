"""Logprobs in the shapes of OpenAI's and vLLM's replies.

Each position is encoded as soon as it is made, since as Python objects a long reply's would take
hundreds of megabytes.
"""

from collections.abc import Iterator
from itertools import chain
from typing import Any

from msgspec import Raw

from aserve.core.steps import Alternatives
from aserve.llm.generation import Generation
from aserve.server.wire import encode
from aserve.text.tokenizer import Tokenizer

Position = tuple[int, float | None, Alternatives]  # a prompt's first token has no logprob


class LogprobWriter:
    def __init__(self, tokenizer: Tokenizer, ids_as_labels: bool) -> None:
        self._tokenizer = tokenizer
        self._label = "token_id:{}".format if ids_as_labels else tokenizer.label

    def for_chat(self, generation: Generation, start: int, end: int) -> dict[str, Any]:
        content = []
        for at in range(start, end):
            entry = self._entry(generation.tokens[at], generation.logprobs[at])
            entry["top_logprobs"] = [self._entry(*each) for each in generation.alternatives.at(at)]
            content.append(Raw(encode(entry)))
        return {"content": content}

    def for_completion(
        self, generation: Generation, start: int, end: int, with_prompt: bool
    ) -> dict[str, list[Any]]:
        positions: Iterator[Position] = (
            (generation.tokens[at], generation.logprobs[at], generation.alternatives.at(at))
            for at in range(start, end)
        )
        tokens: list[str] = []
        logprobs: list[float | None] = []
        tops: list[Raw | None] = []
        for id, logprob, best in chain(_prompt(generation) if with_prompt else (), positions):
            tokens.append(self._label(id))
            logprobs.append(None if logprob is None else _finite(logprob))
            tops.append(None if logprob is None else self._by_label([*best, (id, logprob)]))
        return {"tokens": tokens, "token_logprobs": logprobs, "top_logprobs": tops}

    def for_prompt(self, generation: Generation) -> list[Raw | None]:
        """vLLM's `prompt_logprobs`: for each position, logprobs by token id."""
        return [
            None if logprob is None else self._by_id([(id, logprob), *best])
            for id, logprob, best in _prompt(generation)
        ]

    def _entry(self, id: int, logprob: float) -> dict[str, Any]:
        data = [*self._tokenizer.bytes_of(id)]
        return {"token": self._label(id), "logprob": _finite(logprob), "bytes": data}

    def _by_label(self, scores: Alternatives) -> Raw:
        by_label: dict[str, float] = {}
        for id, logprob in scores:  # best first, and two tokens may read alike
            by_label.setdefault(self._label(id), _finite(logprob))
        return Raw(encode(by_label))

    def _by_id(self, scores: Alternatives) -> Raw:
        label = self._tokenizer.label
        by_id = {id: {"logprob": _finite(p), "decoded_token": label(id)} for id, p in scores}
        return Raw(encode(by_id))


def _prompt(generation: Generation) -> Iterator[Position]:
    scores = generation.prompt_logprobs, generation.prompt_alternatives
    return zip(generation.job.prompt, *scores, strict=True)


def _finite(logprob: float) -> float:
    return logprob if logprob > -9999.0 else -9999.0  # JSON has no infinity
