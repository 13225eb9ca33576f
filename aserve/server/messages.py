"""Anthropic's `/v1/messages`."""

from typing import Any, Literal

import msgspec
from pydantic import Field

from aserve.core.convert import InputModel, ListOf, convert
from aserve.core.errors import EngineError, RequestError
from aserve.llm.params import Params
from aserve.llm.prepare import Job
from aserve.llm.reply import Delta, Reply
from aserve.server.translation import Translation, refuse_unsupported
from aserve.server.wire import describe_error, named_event
from aserve.text.chat import Chat, ContentPart, FunctionCall, Message, PastCall

_STOP_REASONS = {"length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "arguments": ("input_json_delta", "partial_json"),
}


class Block(InputModel):
    type: str
    text: str | None = None
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    tool_use_id: str | None = None
    content: str | ListOf[ContentPart] | None = None


class Turn(InputModel):
    role: Literal["user", "assistant", "system"]
    content: str | ListOf[Block]


class Tool(InputModel):
    name: str
    type: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None


class ToolChoice(InputModel):
    type: Literal["auto", "any", "none", "tool"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class OutputConfig(InputModel):
    format: dict[str, Any] | None = None


class Request(InputModel):
    messages: ListOf[Turn]
    system: str | ListOf[ContentPart] | None = None
    tools: ListOf[Tool] = []
    tool_choice: ToolChoice = Field(default_factory=ToolChoice)
    thinking: dict[str, Any] = {}
    stop_sequences: ListOf[str] = []
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    output_format: dict[str, Any] | None = None
    chat_template_kwargs: dict[str, Any] = {}
    stream: bool = False


class Messages(Translation):
    def jobs(self, fields: dict[str, Any]) -> list[Job]:
        refuse_unsupported(fields, ("mcp_servers", "container"))
        request = convert(fields, Request)
        self.stream = request.stream
        self._blocks = self._calls = 0
        self._kind = ""  # of the block that is open
        sampling: dict[str, Any] = {"stop": request.stop_sequences}
        if wanted := request.output_config.format or request.output_format:
            sampling["response_format"] = wanted | {"json_schema": wanted}
        return [self.preparer.chat(chat_of(request), convert(fields | sampling, Params))]

    def whole(self, replies: list[Reply]) -> dict[str, Any]:
        reply = replies[0]
        calls = iter(reply.completion().tool_calls)
        content = []
        for kind, pieces in reply.blocks:
            if kind == "call":
                call = next(calls)
                content.append(_tool_use(call.id, call.name, _object(call.arguments)))
            elif kind != "arguments":
                content.append(_text_block(kind, "".join(pieces)))
        return self._message(reply) | _stop(reply) | {"content": content}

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


def chat_of(request: Request) -> Chat:
    messages = [Message(role="system", content=request.system)] if request.system else []
    for turn in request.messages:
        messages += _messages(turn)
    choice = request.tool_choice
    choices = {"any": "required", "tool": {"function": {"name": choice.name}}}
    variables = request.chat_template_kwargs
    if kind := request.thinking.get("type"):
        variables = {"enable_thinking": kind != "disabled"} | variables
    last = messages[-1] if messages else None
    fields = {
        "messages": messages,
        "tools": [_function(tool) for tool in request.tools],
        "tool_choice": choices.get(choice.type, choice.type),
        "parallel_tool_calls": not choice.disable_parallel_tool_use,
        "chat_template_kwargs": variables,
        # A last turn of the assistant's is the beginning of its reply.
        "continue_final_message": bool(last and last.role == "assistant" and last.content),
    }
    return convert(fields, Chat)


def _function(tool: Tool) -> dict[str, Any]:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.input_schema}
    return {
        "type": "function" if tool.type in (None, "custom") else tool.type,
        "function": function,
    }


def _messages(turn: Turn) -> list[Message]:
    if isinstance(turn.content, str):
        return [Message(role=turn.role, content=turn.content)]
    results, texts, calls, thoughts = [], [], [], []
    for block in turn.content:
        if block.type == "text":
            texts.append(ContentPart(type="text", text=block.text))
        elif block.type == "tool_use":
            calls.append(
                PastCall(
                    function=FunctionCall(name=block.name or "", arguments=block.input), id=block.id
                )
            )
        elif block.type == "tool_result":
            results.append(
                Message(role="tool", content=block.content, tool_call_id=block.tool_use_id)
            )
        elif block.type in ("thinking", "redacted_thinking"):
            thoughts.append(block.thinking or "")
        else:
            raise RequestError(
                f"Content of type {block.type[:80]!r} is not supported, only text.", "messages"
            )
    if results and not texts:
        return results
    return [
        *results,
        Message(role=turn.role, content=texts, reasoning="".join(thoughts), tool_calls=calls),
    ]


def _text_block(kind: str, text: str) -> dict[str, Any]:
    if kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": ""}
    return {"type": "text", "text": text}


def _tool_use(id: str, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    return {"type": "tool_use", "id": id, "name": name, "input": arguments}


def _object(arguments: str) -> dict[str, Any]:
    """This API has no place for arguments that were cut short, or that are not JSON."""
    try:
        return msgspec.json.decode(arguments, type=dict[str, Any])
    except (ValueError, RecursionError):
        return {}


def _stop(reply: Reply) -> dict[str, Any]:
    sequence = reply.generation.stop_string if reply.ending == "stop" else None
    reason = _STOP_REASONS.get(reply.ending or "", "stop_sequence" if sequence else "end_turn")
    return {"stop_reason": reason, "stop_sequence": sequence}


def _usage(reply: Reply) -> dict[str, int]:
    usage = reply.usage()
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,  # this API counts them apart
        "cache_read_input_tokens": usage.cached_tokens,
        "output_tokens": usage.completion_tokens,
    }
