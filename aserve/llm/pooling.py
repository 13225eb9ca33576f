"""Turn texts to embed or rerank into packs that a rank can trust, and vectors into results."""

import math
import operator
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Literal, NoReturn, cast

from pydantic import Field

from aserve.core.capacity import Capacity
from aserve.core.convert import InputModel, ListOf
from aserve.core.errors import RequestError
from aserve.core.pooling import InputSpan, PoolingConfig
from aserve.llm.packs import Input, Pack, PackLimits, fill_packs
from aserve.llm.prepare import Preparer
from aserve.text.pooling_tokenizer import Frame, PoolingTokenizer, Tokenized

Texts = str | ListOf[str] | ListOf[int] | ListOf[ListOf[int]]
_Count = Annotated[int, Field(ge=1)]
_USES = {
    "embed": "This is an embedding model. Use /v1/embeddings or llm.embed",
    "rerank": "This is a reranker. Use /v1/rerank or llm.rerank",
}
_FOREIGN_IDS = (
    "The ids may be another tokenizer's: LangChain's OpenAIEmbeddings sends such ids unless it has "
    "check_embedding_ctx_length=False."
)


class PoolingParams(InputModel):
    truncate_prompt_tokens: _Count | Literal[-1] | None = None
    truncation_side: Literal["left", "right"] | None = None


class EmbedParams(PoolingParams):
    dimensions: _Count | None = None
    add_special_tokens: bool = True


class RerankParams(PoolingParams):
    max_tokens_per_query: Annotated[int, Field(ge=0)] = 0  # 0 is no limit
    max_tokens_per_doc: Annotated[int, Field(ge=0)] = 0


@dataclass(frozen=True, slots=True)
class PoolingJob:
    """Its results can be read once `run_packs` has returned."""

    packs: list[Pack]
    dimensions: int | None = None
    renormalize: bool = False
    by_similarity: bool = False  # the first input is the query

    @property
    def tokens(self) -> int:
        return sum(len(pack.job.prompt) for pack in self.packs)

    def vectors(self) -> "Iterator[array[float]]":
        for row in chain.from_iterable(pack.rows() for pack in self.packs):
            vector = array("f", bytes(row))[: self.dimensions]
            yield _unit(vector) if self.renormalize else vector

    def scores(self) -> list[float]:
        vectors = self.vectors()
        if not self.by_similarity:
            return [score for (score,) in vectors]
        query = next(vectors)
        return [sum(map(operator.mul, query, document)) for document in vectors]


class PoolingPreparer(Preparer):
    """It takes the place of a generating model's preparer, and refuses what only that can do."""

    tokenizer: PoolingTokenizer

    def __init__(self, folder: Path, vocab_size: int, pooling: PoolingConfig) -> None:
        pairs = pooling.task == "rerank"
        self.tokenizer = PoolingTokenizer(folder, pairs=pairs, lowercase=pooling.lowercase)
        self.pooling, self.vocab_size, self.window = pooling, vocab_size, 0

    def close(self) -> None:
        """Nothing to close: a pooling model starts no grammar compiler."""

    def settle(self, capacity: Capacity) -> None:
        self._limits = PackLimits(capacity.rows, capacity.step_tokens)

    def refuse_generation(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise RequestError(f"{_USES[self.pooling.task]}: it cannot chat or generate.", "model")

    chat = completions = render = refuse_generation
    chat_format = property(refuse_generation)  # type: ignore[assignment]

    def embed(
        self, texts: Texts, params: EmbedParams, param: str, most_tokens: int | None = None
    ) -> PoolingJob:
        """`param` is what the user calls `texts`."""
        if self.pooling.task != "embed":
            raise RequestError(f"{_USES['rerank']}: it gives scores, not embeddings.", "model")
        if (params.dimensions or 0) > (width := self.pooling.width):
            raise RequestError(f"dimensions is more than this model's {width}.", "dimensions")
        each = [texts] if isinstance(texts, str) or (texts and type(texts[0]) is int) else texts
        if each and isinstance(each[0], str):
            frame = self.tokenizer.frame if params.add_special_tokens else Frame([], [], [])
            inputs = self._texts(cast(list[str], each), params, param, frame)
        else:
            inputs = self._token_lists(cast(list[list[int]], each), params, param)
        packs = fill_packs(inputs, self._limits, self.tokenizer, most_tokens)
        shortened = params.dimensions is not None
        return PoolingJob(packs, params.dimensions, shortened and self.pooling.normalizes)

    def rerank(
        self, query: str, documents: list[str], params: RerankParams, most_tokens: int | None = None
    ) -> PoolingJob:
        """A cross-encoder reads each pair. An embedding model gives their cosine similarity."""
        frame, embeds = self.tokenizer.frame, self.pooling.task == "embed"
        inputs: Iterable[Input] = self._pairs(query, documents, params)
        if embeds:
            inputs = chain(
                self._texts([query], params, "query", frame, params.max_tokens_per_query),
                self._texts(documents, params, "documents", frame, params.max_tokens_per_doc),
            )
        packs = fill_packs(inputs, self._limits, self.tokenizer, most_tokens)
        return PoolingJob(packs, renormalize=embeds, by_similarity=embeds)

    def _token_lists(
        self, lists: list[list[int]], params: PoolingParams, param: str
    ) -> Iterator[Input]:
        room, left = self._room(params, 0), self._cuts_left(params)
        for index, ids in enumerate(lists):
            kept = _keep(ids, room, left)
            try:
                self.check_ids(kept, param)
            except RequestError as error:
                raise RequestError(f"{error} {_FOREIGN_IDS}", param) from None
            if len(ids) > room and not params.truncate_prompt_tokens:
                raise self._too_long(f"{param}[{index}]", len(ids), True, param)
            yield self._input(kept, f"{param}[{index}]", param)

    def _texts(
        self, texts: list[str], params: PoolingParams, param: str, frame: Frame, most: int = 0
    ) -> Iterator[Input]:
        room, prompt, unpooled = self._room(params, frame.size), self.pooling.prompt, 0
        if prompt and not self.pooling.pools_prompt:
            (tokenized,) = self.tokenizer.encode_each([prompt], room, False, param)
            unpooled = len(frame.before) + len(tokenized.ids)
        prompted = [prompt + text for text in texts]
        for index, (ids, whole) in enumerate(self._tokenize(prompted, params, param, most, room)):
            name = param if param == "query" else f"{param}[{index}]"
            if len(ids) > room and not params.truncate_prompt_tokens:
                raise self._too_long(name, len(ids) + frame.size, whole, param)
            framed = frame.before + _keep(ids, room, self._cuts_left(params)) + frame.after
            yield self._input(framed, name, param, unpooled=unpooled)

    def _pairs(self, query: str, documents: list[str], params: RerankParams) -> Iterator[Input]:
        frame, left, param = self.tokenizer.frame, self._cuts_left(params), "documents"
        room, most = self._room(params, frame.size), params.max_tokens_per_doc
        (first,) = self._tokenize([query], params, "query", params.max_tokens_per_query, room)
        for index, second in enumerate(self._tokenize(documents, params, param, most, room)):
            name, asked, told = f"The query with {param}[{index}]", first.ids, second.ids
            if len(asked) + len(told) > room:
                if not (params.truncate_prompt_tokens or most):
                    count, exact = len(asked) + len(told), first.whole and second.whole
                    raise self._too_long(name, count + frame.size, exact, param)
                # The longer text is cut first. Each keeps at least half of the room, if it can.
                half = (room + (len(asked) > len(told))) // 2
                asked = _keep(asked, max(half, room - len(told)), left)
                told = _keep(told, room - len(asked), left)
            ids = frame.before + asked + frame.between + told + frame.after
            second_type = frame.second_type
            first_type = None if second_type is None else len(frame.before + asked) + second_type
            yield self._input(ids, name, param, first_type)

    def _tokenize(
        self, texts: list[str], params: PoolingParams, param: str, most: int, room: int
    ) -> Iterator[Tokenized]:
        """With `most`, each text is cut to that many tokens, or to the room if that is less."""
        left = self._cuts_left(params)
        for each in self.tokenizer.encode_each(texts, room, left, param):
            yield Tokenized(_keep(each.ids, min(most, room), left), True) if most else each

    def _input(
        self,
        ids: list[int],
        name: str,
        param: str,
        first_type: int | None = None,
        unpooled: int = 0,
    ) -> Input:
        if not ids:
            raise RequestError(f"{name} is empty.", param)
        self.check_ids(ids, param)  # a tokenizer may have more tokens than its model
        first_type = len(ids) if first_type is None else first_type
        return Input(ids, InputSpan(len(ids), first_type, min(unpooled, len(ids) - 1)))

    def _room(self, params: PoolingParams, special: int) -> int:
        """How many tokens an input's texts may have, beside its `special` tokens."""
        wanted = params.truncate_prompt_tokens or -1
        if (limit := self.window if wanted == -1 else min(wanted, self.window)) <= special:
            raise RequestError(
                f"A limit of {limit} tokens leaves no room beside {special} special tokens.",
                "truncate_prompt_tokens",
            )
        return limit - special

    def _cuts_left(self, params: PoolingParams) -> bool:
        side = params.truncation_side
        return side == "left" if side else self.tokenizer.cuts_left

    def _too_long(self, name: str, tokens: int, exact: bool, param: str) -> RequestError:
        count = tokens if exact else f"more than {self.window}"
        return RequestError(
            f"{name} is too long: it has {count} tokens. This model's maximum context length is "
            f"{self.window} tokens. Shorten it, or set truncate_prompt_tokens to -1 to cut it.",
            param,
            "context_length_exceeded",
        )


def require_pooling(preparer: Preparer) -> PoolingPreparer:
    if not isinstance(preparer, PoolingPreparer):
        raise RequestError(
            "This model generates text, and gives no embeddings and no reranking scores. Serve an "
            "embedding model or a reranker for those.",
            "model",
        )
    return preparer


def _keep(ids: list[int], count: int, cut_left: bool) -> list[int]:
    return ids[max(len(ids) - count, 0) :] if cut_left else ids[:count]


def _unit(vector: "array[float]") -> "array[float]":
    length = math.hypot(*vector) or 1.0
    return array("f", [number / length for number in vector])
