"""OpenAI's `/v1/completions` and `/v1/chat/completions`."""

from abc import abstractmethod
from collections.abc import Iterable
from typing import Annotated, Any, ClassVar

from pydantic import Field

from aserve.core.convert import InputModel, ListOf, convert
from aserve.core.errors import EngineError, RequestError
from aserve.core.steps import Alternatives
from aserve.llm.params import Params
from aserve.llm.prepare import Job
from aserve.llm.reply import Delta, Reply
from aserve.server.translation import Translation, refuse_unsupported
from aserve.server.wire import data_event, describe_error, encode, parse_object
from aserve.text.chat import Chat

MAX_N = 128
MAX_CHOICES = 1024
_DONE = b"data: [DONE]\n\n"
_UNSUPPORTED = (
    "allowed_token_ids", "audio", "bad_words", "functions", "guided_grammar",
    "include_stop_str_in_output", "prompt_embeds", "suffix", "truncate_prompt_tokens",
    "use_beam_search", "web_search_options",
)  # fmt: skip


class StreamOptions(InputModel):
    include_usage: bool | None = None


class Delivery(InputModel):
    n: Annotated[int, Field(ge=1, le=MAX_N)] = 1
    best_of: int | None = None
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    echo: bool = False


class _Choices(Translation):
    """What the two routes share."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def jobs(self, fields: dict[str, Any]) -> list[Job]:
        refuse_unsupported(fields, _UNSUPPORTED)
        if fields.get("skip_special_tokens") is False:
            raise RequestError("skip_special_tokens cannot be false.", "skip_special_tokens")
        self._delivery = delivery = convert(fields, Delivery)
        if delivery.best_of not in (None, delivery.n):
            raise RequestError("A best_of other than n is not supported.", "best_of")
        self.stream = delivery.stream
        self._head = b'data: %b,"choices":[' % encode(self._envelope(self.chunk_object))[:-1]
        jobs = self._prompt_jobs(fields | _vllm_format(fields))
        return [job.choice(index) if index else job for job in jobs for index in range(delivery.n)]

    def whole(self, replies: list[Reply]) -> dict[str, Any]:
        choices = [self._whole_choice(reply) for reply in replies]
        usage = self._usage(replies)
        return self._envelope(self.whole_object) | {"choices": choices, "usage": usage}

    def closing(self, replies: list[Reply]) -> bytes:
        if not self._delivery.stream_options.include_usage:
            return _DONE
        return b'%b],"usage":%b}\n\n%b' % (self._head, encode(self._usage(replies)), _DONE)

    def failure(self, error: EngineError) -> bytes:
        return data_event({"error": describe_error(500, error)}) + _DONE

    @abstractmethod
    def _prompt_jobs(self, fields: dict[str, Any]) -> list[Job]: ...

    @abstractmethod
    def _whole_choice(self, reply: Reply) -> dict[str, Any]: ...

    def _chunk(self, choice: dict[str, Any]) -> bytes:
        return b"%b%b]}\n\n" % (self._head, encode(choice))

    def _envelope(self, kind: str) -> dict[str, Any]:
        id = self.id_prefix + self.id
        return {"id": id, "object": kind, "created": self.created, "model": self.model}

    def _usage(self, replies: list[Reply]) -> dict[str, Any]:
        usages = [reply.usage() for reply in replies]
        firsts = usages[:: self._delivery.n]  # a prompt counts once, whatever its choices
        prompt = sum(usage.prompt_tokens for usage in firsts)
        made = sum(usage.completion_tokens for usage in usages)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": made,
            "total_tokens": prompt + made,
            "prompt_tokens_details": {"cached_tokens": sum(u.cached_tokens for u in firsts)},
        }

    def _prompt_scores(self, reply: Reply) -> dict[str, Any]:
        """vLLM's `prompt_logprobs`: for each position, logprobs by token id."""
        generation = reply.generation
        if generation.job.sampling.prompt_logprobs is None or self._delivery.echo:
            return {}
        label = self.preparer.tokenizer.label
        positions = zip(
            generation.job.prompt,
            generation.prompt_logprobs,
            generation.prompt_alternatives,
            strict=True,
        )
        scores = [
            None
            if logprob is None
            else {
                id: {"logprob": _finite(score), "decoded_token": label(id)}
                for id, score in [(token, logprob), *others]
            }
            for token, logprob, others in positions
        ]
        return {"prompt_logprobs": scores}


class Completions(_Choices):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def opening(self, replies: list[Reply]) -> bytes:
        return b""

    def events(self, reply: Reply, delta: Delta) -> bytes:
        choice = self._choice(
            reply, delta.start, delta.end, delta.parts[0][1] if delta.parts else ""
        )
        return self._chunk(choice) if choice["text"] or choice["logprobs"] or delta.ending else b""

    def _prompt_jobs(self, fields: dict[str, Any]) -> list[Job]:
        self._prompts = _prompts(fields.get("prompt"))
        if len(self._prompts) * self._delivery.n > MAX_CHOICES:
            raise RequestError(f"Prompts times n is over the limit of {MAX_CHOICES}.", "n")
        params = convert({"max_tokens": 16} | fields, Params)
        if self._delivery.echo and params.wants_logprobs:
            params.prompt_logprobs = params.alternatives
        jobs = self.preparer.completions(self._prompts, params)
        self._echoes = [
            prompt if isinstance(prompt, str) else self.preparer.tokenizer.decode(prompt)
            for prompt in (self._prompts if self._delivery.echo else [])
        ]
        self._offsets: dict[int, int] = {}  # by choice: the characters that logprobs have covered
        return jobs

    def _whole_choice(self, reply: Reply) -> dict[str, Any]:
        completion = reply.completion()
        return self._choice(reply, 0, len(completion.token_ids), completion.text)

    def _choice(self, reply: Reply, start: int, end: int, text: str) -> dict[str, Any]:
        choice = {"index": reply.index, "text": text, "logprobs": None}
        choice["finish_reason"] = reply.ending
        if reply.generation.job.logprobs:
            choice["logprobs"] = self._logprobs(reply, start, end)
        if start == 0:
            choice |= self._prompt_scores(reply)
            if self._echoes:
                choice["text"] = self._echoes[reply.index // self._delivery.n] + text
        return choice

    def _logprobs(self, reply: Reply, start: int, end: int) -> dict[str, list[Any]]:
        generation, tokenizer = reply.generation, self.preparer.tokenizer
        ids, offsets = generation.tokens[start:end], []
        logprobs: list[float | None] = [*generation.logprobs[start:end]]
        others = [*map(generation.alternatives.at, range(start, end))]
        if start == 0 and self._echoes:
            ids = generation.job.prompt + ids
            logprobs = generation.prompt_logprobs + logprobs
            others = [*generation.prompt_alternatives, *others]
            echo = self._echoes[reply.index // self._delivery.n]
            offsets = tokenizer.offsets(generation.job.prompt, echo)
            self._offsets[reply.index] = len(echo)
        offset = self._offsets.get(reply.index, 0)
        for id in generation.tokens[start:end]:
            offsets.append(offset)
            offset += tokenizer.width(id)
        self._offsets[reply.index] = offset
        return {
            "tokens": [tokenizer.label(id) for id in ids],
            "token_logprobs": [None if each is None else _finite(each) for each in logprobs],
            "top_logprobs": [
                None if logprob is None else self._by_label([*best, (id, logprob)])
                for id, logprob, best in zip(ids, logprobs, others, strict=True)
            ],
            "text_offset": offsets,
        }

    def _by_label(self, scores: Alternatives) -> dict[str, float]:
        by_label: dict[str, float] = {}
        for id, logprob in scores:  # best first, and two tokens may read alike
            by_label.setdefault(self.preparer.tokenizer.label(id), _finite(logprob))
        return by_label


class ChatCompletions(_Choices):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def opening(self, replies: list[Reply]) -> bytes:
        self._calls = [0] * len(replies)
        role = {"role": "assistant", "content": ""}
        return b"".join(
            self._chunk({"index": reply.index, "delta": role, "finish_reason": None})
            for reply in replies
        )

    def events(self, reply: Reply, delta: Delta) -> bytes:
        changes = [self._change(reply, kind, piece) for kind, piece in delta.parts]
        logprobs = self._logprobs(reply, delta.start, delta.end)
        if logprobs and not changes:
            changes.append({})
        data = b""
        for change in changes:
            choice = {"index": reply.index, "delta": change, "finish_reason": None}
            data += self._chunk(choice | {"logprobs": logprobs})
            logprobs = None
        if delta.ending:
            data += self._chunk({"index": reply.index, "delta": {}, "finish_reason": delta.ending})
        return data

    def _change(self, reply: Reply, kind: str, piece: str) -> dict[str, Any]:
        if kind == "text":
            return {"content": piece}
        if kind == "reasoning":
            return _reasoning(piece)
        if kind == "arguments":
            call = {"index": self._calls[reply.index] - 1, "function": {"arguments": piece}}
            return {"tool_calls": [call]}
        index = self._calls[reply.index]
        self._calls[reply.index] += 1
        return {"tool_calls": [{"index": index, **_call(reply.call_ids[index], piece, "")}]}

    def _prompt_jobs(self, fields: dict[str, Any]) -> list[Job]:
        if self._delivery.echo:
            raise RequestError("echo is not supported in a chat.", "echo")
        if "audio" in convert(fields.get("modalities", []), list[str], "modalities"):
            raise RequestError("Audio output is not supported.", "modalities")
        if "max_completion_tokens" in fields:
            fields["max_tokens"] = fields["max_completion_tokens"]
        chat = convert(fields, Chat)
        if fields.get("reasoning_effort") == "none":
            chat.chat_template_kwargs.setdefault("enable_thinking", False)
        return [self.preparer.chat(chat, convert(fields, Params))]

    def _whole_choice(self, reply: Reply) -> dict[str, Any]:
        completion = reply.completion()
        message: dict[str, Any] = {"role": "assistant", "content": completion.text}
        if completion.reasoning:
            message |= _reasoning(completion.reasoning)
        if calls := completion.tool_calls:
            message["content"] = completion.text or None
            message["tool_calls"] = [_call(call.id, call.name, call.arguments) for call in calls]
        return self._prompt_scores(reply) | {
            "index": reply.index,
            "message": message,
            "logprobs": self._logprobs(reply, 0, len(completion.token_ids)),
            "finish_reason": completion.finish_reason,
        }

    def _logprobs(self, reply: Reply, start: int, end: int) -> dict[str, Any] | None:
        generation = reply.generation
        if not generation.job.logprobs:
            return None
        chosen = zip(generation.tokens[start:end], generation.logprobs[start:end], strict=True)
        entries = self._entries(chosen)
        others = map(generation.alternatives.at, range(start, end))
        for entry, best in zip(entries, others, strict=True):
            entry["top_logprobs"] = self._entries(best)
        return {"content": entries}

    def _entries(self, scores: Iterable[tuple[int, float]]) -> list[dict[str, Any]]:
        tokenizer = self.preparer.tokenizer
        return [
            {
                "token": tokenizer.label(id),
                "logprob": _finite(p),
                "bytes": [*tokenizer.bytes_of(id)],
            }
            for id, p in scores
        ]


def _prompts(prompt: object) -> list[str] | list[list[int]]:
    if prompt is None:
        raise RequestError("prompt is required.", "prompt")
    if not isinstance(prompt, list):
        return [convert(prompt, str, "prompt")]
    if prompt and isinstance(prompt[0], str):
        return convert(prompt, ListOf[str], "prompt")
    if prompt and isinstance(prompt[0], list):
        return convert(prompt, ListOf[ListOf[int]], "prompt")
    return [convert(prompt, ListOf[int], "prompt")]


def _vllm_format(fields: dict[str, Any]) -> dict[str, Any]:
    """`structured_outputs` and the older `guided_*` fields, as a `response_format`."""
    asked = convert(fields.get("structured_outputs", {}), dict[str, Any], "structured_outputs")
    for kind in ("grammar", "structural_tag"):
        if asked.get(kind):
            raise RequestError(f"A {kind} is not supported.", "structured_outputs")
    json, regex, choice = (
        asked.get(kind, fields.get(f"guided_{kind}")) for kind in ("json", "regex", "choice")
    )
    if isinstance(json, str):
        json = parse_object(json.encode(), "The schema")
    if json is not None:
        return {"response_format": {"type": "json_schema", "json_schema": {"schema": json}}}
    if regex is not None:
        return {"response_format": {"type": "regex", "regex": regex}}
    if choice is not None:
        return {"response_format": {"type": "choice", "choices": choice}}
    return {"response_format": {"type": "json_object"}} if asked.get("json_object") else {}


def _reasoning(text: str) -> dict[str, str]:
    return {"reasoning": text, "reasoning_content": text}  # clients are split between the two


def _call(id: str, name: str, arguments: str) -> dict[str, Any]:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _finite(logprob: float) -> float:
    return logprob if logprob > -9999.0 else -9999.0  # JSON has no infinity
