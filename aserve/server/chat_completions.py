"""OpenAI's `/v1/chat/completions`."""

from typing import Any, Self

from pydantic import Field, ModelWrapValidatorHandler, model_validator

from aserve.core.convert import ListOf
from aserve.core.errors import RequestError
from aserve.llm.params import Natural
from aserve.llm.prepare import Job
from aserve.llm.reply import Delta, Reply
from aserve.server.bodies import Unsupported
from aserve.server.choices import ChoicesBody, ChoicesTranslation
from aserve.server.wire import data_event, encode
from aserve.text.chat import Chat, custom_input

# Nearly every chunk is one of these, and filling it in is quicker than encoding a dict.
_TEXT_CHUNK = b'%b{"index":%d,"delta":{"content":%b},"finish_reason":null,"logprobs":null}]}\n\n'


class ChatBody(ChoicesBody, Chat):
    max_completion_tokens: Natural | None = None
    modalities: ListOf[str] = []
    include_reasoning: bool = True

    audio: Unsupported = None
    echo: Unsupported = None
    functions_: Unsupported = Field(None, alias="functions")  # `Chat` has a method of this name
    return_prompt_text: Unsupported = None
    web_search_options: Unsupported = None

    @model_validator(mode="wrap")
    @classmethod
    def _prefer_the_newer_limit(cls, body: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        if not isinstance(body, dict) or body.get("max_completion_tokens") is None:
            return validate(body)
        body.pop("max_tokens", None)  # some clients leave one of -1 beside it
        checked = validate(body)
        checked.max_tokens = checked.max_completion_tokens
        return checked

    def needs_grammar(self) -> bool:
        return super().needs_grammar() or self.tool_choice not in ("auto", "none")


class ChatCompletions(ChoicesTranslation):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def opening(self, replies: list[Reply]) -> bytes:
        self._calls = [0] * len(replies)
        # By choice: a custom tool's arguments so far. Its input is sent once they are whole.
        self._custom_arguments: dict[int, list[str]] = {}
        role = {"delta": {"role": "assistant", "content": ""}, "finish_reason": None}
        chunks = [self._chunk(reply, {"index": reply.index, **role}) for reply in replies]
        if about := self._about_prompt(replies[0]):
            first = {"choices": [{"index": 0, **role}], **about}
            chunks[0] = data_event(self._envelope(self.chunk_object) | first)
        return b"".join(chunks)

    def events(self, reply: Reply, delta: Delta) -> bytes:
        if self._text_only and delta.start and not delta.ending and len(delta.parts) == 1:
            kind, piece = delta.parts[0]
            if kind == "text":
                return _TEXT_CHUNK % (self._head, reply.index, encode(piece))
        changes = [each for part in delta.parts for each in self._changes(reply, *part)]
        if delta.ending:
            changes += self._finish_custom_call(reply)
        details = self._details(reply, delta.start, delta.end) if self._detailed else None
        if details and not changes:
            changes.append({})
        data = b""
        for change in changes:
            choice = {
                "index": reply.index,
                "delta": change,
                "finish_reason": None,
                "logprobs": None,
            }
            data += self._chunk(reply, choice | details if details else choice)
            details = None
        if delta.ending:
            choice = {"index": reply.index, "delta": {}, "finish_reason": delta.ending}
            data += self._chunk(reply, choice)
        return data

    def _changes(self, reply: Reply, kind: str, piece: str) -> list[dict[str, Any]]:
        if kind == "text":
            return [{"content": piece}]
        if kind == "reasoning":
            return [_reasoning(piece)] if self._shows_reasoning else []
        index = self._calls[reply.index]
        if kind == "arguments":
            if reply.index in self._custom_arguments:
                self._custom_arguments[reply.index].append(piece)
                return []
            return [{"tool_calls": [{"index": index - 1, "function": {"arguments": piece}}]}]
        changes = self._finish_custom_call(reply)
        self._calls[reply.index] += 1
        if piece in self._custom_tools:
            self._custom_arguments[reply.index] = []
        call = self._call(reply.call_ids[index], piece, "")
        return [*changes, {"tool_calls": [{"index": index, **call}]}]

    def _finish_custom_call(self, reply: Reply) -> list[dict[str, Any]]:
        if (pieces := self._custom_arguments.pop(reply.index, None)) is None:
            return []
        custom = {"input": custom_input("".join(pieces))}
        return [{"tool_calls": [{"index": self._calls[reply.index] - 1, "custom": custom}]}]

    def _prompt_jobs(self, body: ChatBody) -> list[Job]:
        if "audio" in body.modalities:
            raise RequestError("Audio output is not supported.", "modalities")
        self._custom_tools = {tool.custom.name for tool in body.tools if tool.custom}
        self._shows_reasoning = body.include_reasoning
        self._scores_prompt = body.prompt_logprobs is not False
        self._detailed = body.wants_logprobs or self._scores_prompt or self._returns_ids
        return [self.preparer.chat(body, body)]

    def _whole_choice(self, reply: Reply) -> dict[str, Any]:
        completion = reply.completion()
        message: dict[str, Any] = {"role": "assistant", "content": completion.text}
        if completion.reasoning and self._shows_reasoning:
            message |= _reasoning(completion.reasoning)
        if calls := completion.tool_calls:
            message["content"] = completion.text or None
            message["tool_calls"] = [self._call(c.id, c.name, c.arguments) for c in calls]
        choice = {"index": reply.index, "message": message, "logprobs": None}
        choice["finish_reason"] = completion.finish_reason
        return choice | self._details(reply, 0, len(completion.token_ids))

    def _about_prompt(self, reply: Reply) -> dict[str, Any]:
        return {"prompt_token_ids": reply.generation.job.prompt} if self._returns_ids else {}

    def _details(self, reply: Reply, start: int, end: int) -> dict[str, Any]:
        """What a choice holds on request about these of its tokens."""
        generation = reply.generation
        details: dict[str, Any] = {}
        if generation.job.logprobs:
            details["logprobs"] = self._logprobs.for_chat(generation, start, end)
        if self._returns_ids:
            details["token_ids"] = generation.tokens[start:end]
        if self._scores_prompt and start == 0:
            details["prompt_logprobs"] = self._logprobs.for_prompt(generation)
        return details

    def _call(self, id: str, name: str, arguments: str) -> dict[str, Any]:
        if name in self._custom_tools:
            custom = {"name": name, "input": arguments and custom_input(arguments)}
            return {"id": id, "type": "custom", "custom": custom}
        return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _reasoning(text: str) -> dict[str, str]:
    return {"reasoning": text, "reasoning_content": text}  # clients are split between the two
