"""OpenAI's `/v1/responses`, without stored state."""

from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import Field

from aserve.core.convert import InputModel, ListOf, convert
from aserve.core.errors import EngineError, RequestError
from aserve.llm.params import Params
from aserve.llm.prepare import Job
from aserve.llm.reply import Delta, Reply
from aserve.server.translation import Translation, refuse_unsupported
from aserve.server.wire import named_event
from aserve.text.chat import Chat, ContentPart, FunctionCall, Message, PastCall, text_of

_UNSUPPORTED = ("previous_response_id", "conversation", "prompt", "background", "top_logprobs")
_REPEATED = ("instructions", "max_output_tokens", "metadata", "temperature", "text", "top_p")


class Item(InputModel):
    type: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | ListOf[ContentPart] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: str | ListOf[ContentPart] | None = None


class TextSettings(InputModel):
    format: dict[str, Any] | None = None


class Request(InputModel):
    input: str | ListOf[Item]
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: ListOf[dict[str, Any]] = []
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    text: TextSettings = Field(default_factory=TextSettings)
    reasoning: dict[str, Any] = {}
    include: ListOf[str] = []
    truncation: Literal["disabled"] = "disabled"
    stream: bool = False


@dataclass
class _Output:
    """An item of the response while it is written."""

    kind: str  # text, reasoning or call
    id: str
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    status: str = "in_progress"

    def part(self) -> dict[str, Any]:
        if self.kind == "reasoning":
            return {"type": "reasoning_text", "text": "".join(self.pieces)}
        return {"type": "output_text", "text": "".join(self.pieces), "annotations": []}

    def item(self) -> dict[str, Any]:
        if self.kind == "call":
            item = {"type": "function_call", "id": f"fc_{self.id}", "call_id": self.id}
            item |= {"name": self.name, "arguments": "".join(self.pieces)}
            return item | {"status": self.status}
        content = [self.part()] if self.status != "in_progress" else []
        common = {"id": self.id, "status": self.status, "content": content}
        if self.kind == "reasoning":
            return {"type": "reasoning", "summary": [], **common}
        return {"type": "message", "role": "assistant", **common}


_EVENT_STEMS = {
    "text": "output_text",
    "reasoning": "reasoning_text",
    "call": "function_call_arguments",
}


class Responses(Translation):
    def jobs(self, fields: dict[str, Any]) -> list[Job]:
        refuse_unsupported(fields, _UNSUPPORTED)
        request = convert(fields, Request)
        if "message.output_text.logprobs" in request.include:
            raise RequestError("Logprobs are not supported here. Use chat completions.", "include")
        self.stream = request.stream
        self._outputs: list[_Output] = []
        self._sequence = self._calls = self._reasoning_tokens = 0
        self._settings = {name: fields.get(name) for name in _REPEATED} | {
            "tools": request.tools,
            "tool_choice": request.tool_choice,
            "parallel_tool_calls": request.parallel_tool_calls,
        }
        choice = request.tool_choice
        chat_fields = {
            "messages": _messages(request),
            "tools": [_nested(tool) for tool in request.tools],
            "tool_choice": _nested(choice) if isinstance(choice, dict) else choice,
        }
        chat = convert(fields | chat_fields, Chat)
        if request.reasoning.get("effort") == "none":
            chat.chat_template_kwargs.setdefault("enable_thinking", False)
        wanted = request.text.format or {"type": "text"}
        sampling = {
            "max_tokens": request.max_output_tokens,
            "response_format": wanted | {"json_schema": wanted},
        }
        return [self.preparer.chat(chat, convert(fields | sampling, Params))]

    def whole(self, replies: list[Reply]) -> dict[str, Any]:
        while delta := replies[0].read(1):  # token by token, to count those that reason
            self.events(replies[0], delta)
        return self._final(replies[0])

    def opening(self, replies: list[Reply]) -> bytes:
        response = self._response("in_progress")
        return b"".join(self._event(name, response=response) for name in ("created", "in_progress"))

    def events(self, reply: Reply, delta: Delta) -> bytes:
        data = b""
        for kind, piece in delta.parts:
            if kind == "call":
                data += self._begin(_Output(kind, reply.call_ids[self._calls], piece))
                self._calls += 1
                continue
            if kind != "arguments" and (not self._outputs or self._outputs[-1].kind != kind):
                prefix = "msg" if kind == "text" else "rs"
                data += self._begin(_Output(kind, f"{prefix}_{self.id}_{len(self._outputs)}"))
            if kind == "reasoning":
                self._reasoning_tokens = delta.end
            self._outputs[-1].pieces.append(piece)
            data += self._piece_event("delta", delta=piece)
        if delta.ending:
            if not self._outputs:
                data += self._begin(_Output("text", f"msg_{self.id}_0"))
            data += self._finish("incomplete" if delta.ending == "length" else "completed")
        return data

    def closing(self, replies: list[Reply]) -> bytes:
        response = self._final(replies[0])
        return self._event(response["status"], response=response)

    def failure(self, error: EngineError) -> bytes:
        fault = {"code": "server_error", "message": str(error)}
        data = self._finish("incomplete")
        return data + self._event("failed", response=self._response("failed") | {"error": fault})

    def _begin(self, output: _Output) -> bytes:
        data = self._finish("completed")
        self._outputs.append(output)
        index = len(self._outputs) - 1
        data += self._event("output_item.added", output_index=index, item=output.item())
        if output.kind != "call":
            data += self._event("content_part.added", **self._place(), part=output.part())
        return data

    def _finish(self, status: str) -> bytes:
        if not self._outputs:
            return b""
        output = self._outputs[-1]
        output.status = status
        if output.kind == "call":
            data = self._piece_event("done", name=output.name, arguments="".join(output.pieces))
        else:
            data = self._piece_event("done", text="".join(output.pieces))
            data += self._event("content_part.done", **self._place(), part=output.part())
        index = len(self._outputs) - 1
        return data + self._event("output_item.done", output_index=index, item=output.item())

    def _piece_event(self, stage: str, **fields: object) -> bytes:
        kind = self._outputs[-1].kind
        if kind == "text":
            fields["logprobs"] = []
        return self._event(f"{_EVENT_STEMS[kind]}.{stage}", **self._place(), **fields)

    def _place(self) -> dict[str, Any]:
        output, index = self._outputs[-1], len(self._outputs) - 1
        if output.kind == "call":
            return {"item_id": f"fc_{output.id}", "output_index": index}
        return {"item_id": output.id, "output_index": index, "content_index": 0}

    def _event(self, name: str, /, **fields: object) -> bytes:
        if not self.stream:
            return b""
        self._sequence += 1
        return named_event(f"response.{name}", sequence_number=self._sequence - 1, **fields)

    def _final(self, reply: Reply) -> dict[str, Any]:
        cut, usage = reply.ending == "length", reply.usage()
        return self._response("incomplete" if cut else "completed") | {
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": usage.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
                "total_tokens": usage.total_tokens,
            },
        }

    def _response(self, status: str) -> dict[str, Any]:
        return self._settings | {
            "id": f"resp_{self.id}",
            "object": "response",
            "created_at": self.created,
            "model": self.model,
            "status": status,
            "store": False,
            "error": None,
            "output": [output.item() for output in self._outputs],
        }


def _nested(tool: dict[str, Any]) -> dict[str, Any]:
    """A tool or a choice of one, as a chat completion writes it."""
    kind = tool.get("type")
    return {"type": kind, "function": tool if kind == "function" else None}


def _messages(request: Request) -> list[Message]:
    messages = (
        [Message(role="system", content=request.instructions)] if request.instructions else []
    )
    items = [Item(content=request.input)] if isinstance(request.input, str) else request.input

    def assistant_turn() -> Message:
        """Reasoning, text and calls are separate items here, and one message to a template."""
        if not messages or messages[-1].role != "assistant":
            messages.append(Message(role="assistant"))
        return messages[-1]

    for item in items:
        if item.type == "function_call":
            turn = assistant_turn()
            turn.tool_calls = turn.tool_calls or []
            function = FunctionCall(name=item.name or "", arguments=item.arguments)
            turn.tool_calls.append(PastCall(function=function, id=item.call_id))
        elif item.type == "function_call_output":
            messages.append(Message(role="tool", content=item.output, tool_call_id=item.call_id))
        elif item.type == "reasoning":
            assistant_turn().reasoning = text_of(item.content)
        elif item.type and item.type != "message":
            raise RequestError(f"Input of type {item.type[:80]!r} is not supported.", "input")
        elif item.role == "assistant" and not assistant_turn().content:
            messages[-1].content = item.content
        else:
            messages.append(Message(role=item.role or "user", content=item.content))
    return messages
