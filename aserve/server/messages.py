"""Anthropic's `/v1/messages`."""

from collections.abc import Iterator
from typing import Any

import msgspec

from aserve.core.errors import EngineError, PromptTooLong, RequestError
from aserve.llm.prepare import Job
from aserve.llm.reply import Delta, Reply
from aserve.server.messages_input import MessagesBody
from aserve.server.translation import Translation
from aserve.server.wire import describe_error, encode, named_event

_STOP_REASONS = {"length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "arguments": ("input_json_delta", "partial_json"),
}


class Messages(Translation):
    def jobs(self, body: MessagesBody) -> list[Job]:
        self._blocks = self._calls = 0
        self._kind = ""  # of the block that is open
        try:
            return [self.preparer.chat(body.chat(), body)]
        except PromptTooLong as error:
            # Anthropic's clients match these words, and read the two numbers.
            words = f"prompt is too long: {error.tokens} tokens > {error.limit - 1} maximum."
            raise RequestError(f"{words} {error}", error.param, error.code) from None

    def whole(self, replies: list[Reply]) -> Iterator[bytes]:
        reply = replies[0]
        calls = iter(reply.completion().tool_calls)
        content = []
        for kind, pieces in reply.blocks:
            if kind == "call":
                call = next(calls)
                content.append(_tool_use(call.id, call.name, _object(call.arguments)))
            elif kind != "arguments":
                content.append(_text_block(kind, "".join(pieces)))
        yield encode(self._message(reply) | _stop(reply) | {"content": content})

    def opening(self, replies: list[Reply]) -> bytes:
        return named_event("message_start", message=self._message(replies[0]))

    def events(self, reply: Reply, delta: Delta) -> bytes:
        data = b""
        for kind, piece in delta.parts:
            if kind == "call":
                data += self._begin("arguments", _tool_use(reply.call_ids[self._calls], piece, {}))
                self._calls += 1
                continue
            if kind != self._kind:
                data += self._begin(kind, _text_block(kind, ""))
            name, key = _DELTAS[kind]
            change = {"type": name, key: piece}
            data += named_event("content_block_delta", index=self._blocks - 1, delta=change)
        return data

    def closing(self, replies: list[Reply]) -> bytes:
        ending = named_event("message_delta", delta=_stop(replies[0]), usage=_usage(replies[0]))
        return self._finish() + ending + named_event("message_stop")

    def failure(self, error: EngineError) -> bytes:
        return named_event("error", error=describe_error(500, error))

    def _begin(self, kind: str, block: dict[str, Any]) -> bytes:
        data = self._finish()
        data += named_event("content_block_start", index=self._blocks, content_block=block)
        self._kind = kind
        self._blocks += 1
        return data

    def _finish(self) -> bytes:
        return named_event("content_block_stop", index=self._blocks - 1) if self._blocks else b""

    def _message(self, reply: Reply) -> dict[str, Any]:
        return {
            "id": f"msg_{self.id}",
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(reply),
        }


def _text_block(kind: str, text: str) -> dict[str, Any]:
    if kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": ""}
    return {"type": "text", "text": text}


def _tool_use(id: str, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    return {"type": "tool_use", "id": id, "name": name, "input": arguments}


def _object(arguments: str) -> dict[str, Any]:
    """Arguments that were cut short, or are not JSON, are wrapped as Anthropic's guide advises."""
    try:
        return msgspec.json.decode(arguments, type=dict[str, Any])
    except (ValueError, RecursionError):
        return {"INVALID_JSON": arguments} if arguments else {}


def _stop(reply: Reply) -> dict[str, Any]:
    sequence = reply.generation.stop_string if reply.ending == "stop" else None
    reason = _STOP_REASONS.get(reply.ending or "", "stop_sequence" if sequence else "end_turn")
    return {"stop_reason": reason, "stop_sequence": sequence}


def _usage(reply: Reply) -> dict[str, int]:
    usage = reply.usage()
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,  # this API counts them apart
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }
