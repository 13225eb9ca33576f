"""What `/v1/completions` and `/v1/chat/completions` share: a list of choices, and usage."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar

from pydantic import Field

from aserve.core.convert import InputModel
from aserve.core.errors import EngineError, RequestError
from aserve.llm.prepare import Job, Preparer
from aserve.llm.reply import Reply
from aserve.llm.results import Usage
from aserve.server.bodies import ChoiceList, GenerationBody, StructuredOutputs, Unsupported
from aserve.server.logprobs import LogprobWriter
from aserve.server.translation import Translation
from aserve.server.wire import data_event, describe_error, encode

MAX_N = 128
_DONE = b"data: [DONE]\n\n"


class StreamOptions(InputModel):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


_ALL_USAGE = StreamOptions.model_construct(include_usage=True, continuous_usage_stats=True)


class ChoicesBody(GenerationBody):
    n: Annotated[int, Field(ge=1, le=MAX_N)] = 1
    best_of: int | None = None
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    # vLLM's older spelling of `structured_outputs`
    guided_json: str | dict[str, Any] | None = None
    guided_regex: str | None = None
    guided_choice: ChoiceList | None = None
    guided_grammar: str | None = None

    guided_whitespace_pattern: Unsupported = None
    prompt_embeds: Unsupported = None
    suffix: Unsupported = None

    def model_post_init(self, context: Any) -> None:
        if self.best_of not in (None, self.n):
            raise RequestError("A best_of other than n is not supported.", "best_of")
        guided = self.guided_json, self.guided_regex, self.guided_choice, self.guided_grammar
        if guided != (None, None, None, None):
            asked = dict(zip(("json", "regex", "choice", "grammar"), guided, strict=True))
            self.set_format(StructuredOutputs.model_validate(asked).response_format())
        super().model_post_init(context)


class ChoicesTranslation(Translation):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, force_usage: bool, id: str, model: str, preparer: Preparer) -> None:
        super().__init__(id, model, preparer)
        self._force_usage = force_usage

    def jobs(self, body: ChoicesBody) -> list[Job]:
        self.n = body.n
        self._head = b'data: %b,"choices":[' % encode(self._envelope(self.chunk_object))[:-1]
        options = _ALL_USAGE if self._force_usage else body.stream_options
        self._last_usage = bool(options and options.include_usage)
        self._running_usage = bool(options and self._last_usage and options.continuous_usage_stats)
        self._returns_ids = body.return_token_ids
        # Whether a chunk in the middle of a reply holds nothing but its text.
        self._text_only = not (self._running_usage or self._returns_ids or body.wants_logprobs)
        self._logprobs = LogprobWriter(self.preparer.tokenizer, body.return_tokens_as_token_ids)
        return self._prompt_jobs(body)

    def whole(self, replies: list[Reply]) -> Iterator[bytes]:
        envelope = self._envelope(self.whole_object) | self._about_prompt(replies[0])
        yield b'%b,"choices":[' % encode(envelope)[:-1]
        for reply in replies:
            if reply.index:
                yield b","
            yield encode(self._whole_choice(reply))
        yield b'],"usage":%b}' % encode(self._usage(replies))

    def closing(self, replies: list[Reply]) -> bytes:
        if not self._last_usage:
            return _DONE
        return b'%b],"usage":%b}\n\n%b' % (self._head, encode(self._usage(replies)), _DONE)

    def failure(self, error: EngineError) -> bytes:
        return data_event({"error": describe_error(500, error)}) + _DONE

    @abstractmethod
    def _prompt_jobs(self, body: Any) -> list[Job]: ...

    @abstractmethod
    def _whole_choice(self, reply: Reply) -> dict[str, Any]: ...

    def _about_prompt(self, reply: Reply) -> dict[str, Any]:
        """Fields that stand beside `choices`, once in a response."""
        return {}

    def _chunk(self, reply: Reply, choice: dict[str, Any]) -> bytes:
        if self._running_usage:
            usage = encode(_token_counts([reply.usage()], 1))
            return b'%b%b],"usage":%b}\n\n' % (self._head, encode(choice), usage)
        return b"%b%b]}\n\n" % (self._head, encode(choice))

    def _envelope(self, kind: str) -> dict[str, Any]:
        id = self.id_prefix + self.id
        return {"id": id, "object": kind, "created": self.created, "model": self.model}

    def _usage(self, replies: list[Reply]) -> dict[str, Any]:
        counts = _token_counts([reply.usage() for reply in replies], self.n)
        # This count reads the whole reply, so it is left out of the usage in each chunk.
        reasoning = sum(reply.reasoning_tokens for reply in replies)
        return counts | {"completion_tokens_details": {"reasoning_tokens": reasoning}}


def _token_counts(usages: list[Usage], n: int) -> dict[str, Any]:
    firsts = usages[::n]  # a prompt counts once, whatever its choices
    prompt = sum(usage.prompt_tokens for usage in firsts)
    made = sum(usage.completion_tokens for usage in usages)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": made,
        "total_tokens": prompt + made,
        "prompt_tokens_details": {"cached_tokens": sum(usage.cached_tokens for usage in firsts)},
    }
