"""OpenAI's embeddings, and reranking in the form that suits both Jina's and Cohere's clients."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationInfo, field_validator

from aserve.core.convert import InputModel, ListOf
from aserve.core.errors import RequestError
from aserve.llm.pooling import EmbedParams, PoolingJob, PoolingPreparer, RerankParams
from aserve.server.bodies import Refused, TokenIds, Unsupported
from aserve.server.wire import encode

MAX_INPUTS = 10_000
MAX_TOKENS = 1 << 22  # of a request's inputs together, with the query counted once for each pair


class PoolingBody(InputModel):
    """A body that knows its job, and the reply to it."""

    # The checkpoint decides these, and false would ask for something too.
    activation: Refused = None
    normalize: Refused = None
    use_activation: Refused = None

    chat_template: Unsupported = None
    chat_template_kwargs: Unsupported = None
    instruction: Unsupported = None
    mm_processor_kwargs: Unsupported = None

    @abstractmethod
    def job(self, preparer: PoolingPreparer) -> PoolingJob: ...

    @abstractmethod
    def reply(self, job: PoolingJob, id: str, model: str) -> Iterator[bytes]: ...

    @field_validator("input", "documents", mode="before", check_fields=False)
    @classmethod
    def _count_inputs(cls, inputs: Any, info: ValidationInfo) -> Any:
        """Before their items are validated, so that too many are refused at once."""
        name = info.field_name
        if inputs == []:
            raise RequestError(f"{name} is empty.", name)
        if isinstance(inputs, list) and len(inputs) > MAX_INPUTS and type(inputs[0]) is not int:
            raise RequestError(f"{name} has more than the limit of {MAX_INPUTS} items.", name)
        return inputs


class EmbeddingBody(PoolingBody, EmbedParams):
    input: Annotated[
        str | ListOf[str] | TokenIds | ListOf[TokenIds], Field(union_mode="left_to_right")
    ]
    encoding_format: Literal["float", "base64"] = "float"
    embed_dtype: Literal["float32"] = "float32"
    endianness: Literal["native", "little"] = "native"

    messages: Unsupported = None
    input_type: Unsupported = None
    prompt_name: Unsupported = None
    task: Unsupported = None

    def job(self, preparer: PoolingPreparer) -> PoolingJob:
        return preparer.embed(self.input, self, "input", MAX_TOKENS)

    def reply(self, job: PoolingJob, id: str, model: str) -> Iterator[bytes]:
        head = {"id": f"embd-{id}", "object": "list", "model": model, "usage": _usage(job)}
        yield encode(head)[:-1] + b',"data":['
        packed = self.encoding_format == "base64"
        for index, vector in enumerate(job.vectors()):
            embedding = vector.tobytes() if packed else vector.tolist()  # msgspec writes base64
            item = encode({"object": "embedding", "index": index, "embedding": embedding})
            yield b"," + item if index else item
        yield b"]}"


class Document(InputModel):
    text: str

    image: Unsupported = None


class RerankBody(PoolingBody, RerankParams):
    query: str
    documents: ListOf[str | Document]
    top_n: Annotated[int, Field(ge=0)] = 0  # 0 is all
    return_documents: bool = True

    max_chunks_per_doc: Unsupported = None
    rank_fields: Unsupported = None
    return_embeddings: Unsupported = None

    def job(self, preparer: PoolingPreparer) -> PoolingJob:
        return preparer.rerank(self.query, self._texts(), self, MAX_TOKENS)

    def reply(self, job: PoolingJob, id: str, model: str) -> Iterator[bytes]:
        scores, texts = job.scores(), self._texts()
        best = sorted(range(len(scores)), key=lambda index: -scores[index])[: self.top_n or None]
        results = [
            {"index": index, "relevance_score": scores[index]}
            | ({"document": {"text": texts[index]}} if self.return_documents else {})
            for index in best
        ]
        yield encode(
            {"id": f"rerank-{id}", "model": model, "usage": _usage(job), "results": results}
        )

    def _texts(self) -> list[str]:
        return [each if isinstance(each, str) else each.text for each in self.documents]


def _usage(job: PoolingJob) -> dict[str, int]:
    return dict.fromkeys(("prompt_tokens", "total_tokens"), job.tokens)
