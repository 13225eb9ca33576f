"""OpenAI's `/v1/responses`."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from msgspec import Raw

from aserve.core.convert import ListOf, convert
from aserve.core.errors import EngineError, RequestError
from aserve.llm.prepare import Job, Preparer
from aserve.llm.reply import Delta, Reply
from aserve.server.response_store import ResponseStore, StoredResponse
from aserve.server.responses_input import Item, ResponsesBody
from aserve.server.translation import Translation
from aserve.server.wire import MAX_BODY_BYTES, encode, named_event, parse_object
from aserve.text.chat import custom_input

_ECHOED = (
    "instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "previous_response_id",
    "store", "temperature", "text", "tool_choice", "tools", "top_p",
)  # fmt: skip
_EVENT_STEMS = {
    "text": "output_text",
    "reasoning": "reasoning_text",
    "function": "function_call_arguments",
    "custom": "custom_tool_call_input",
}


@dataclass
class _Output:
    """An item of the response while it is written."""

    kind: str  # a key of `_EVENT_STEMS`
    id: str
    call: dict[str, str] = field(default_factory=dict)  # its call_id, name and namespace
    pieces: list[str] = field(default_factory=list)
    status: str = "in_progress"

    def text(self) -> str:
        text = "".join(self.pieces)
        return custom_input(text) if text and self.kind == "custom" else text

    def part(self) -> dict[str, Any]:
        if self.kind == "reasoning":
            return {"type": "reasoning_text", "text": self.text()}
        return {"type": "output_text", "text": self.text(), "annotations": []}

    def item(self) -> dict[str, Any]:
        common = {"id": self.id, "status": self.status, **self.call}
        if self.kind == "function":
            return {"type": "function_call", **common, "arguments": self.text()}
        if self.kind == "custom":
            return {"type": "custom_tool_call", **common, "input": self.text()}
        content = [self.part()] if self.status != "in_progress" else []
        if self.kind == "reasoning":
            return {"type": "reasoning", **common, "summary": [], "content": content}
        return {"type": "message", **common, "role": "assistant", "content": content}


class Responses(Translation):
    def __init__(self, store: ResponseStore, id: str, model: str, preparer: Preparer) -> None:
        super().__init__(id, model, preparer)
        self._store = store
        self._outputs: list[_Output] = []
        self._sequence = self._calls = 0

    def jobs(self, body: ResponsesBody) -> list[Job]:
        items = self._earlier_items(body.previous_response_id) + body.items()
        chat, self._tools = body.chat(items)
        job = self.preparer.chat(chat, body)
        self._streams, self._shows_reasoning = body.stream, body.include_reasoning
        self._response_id = self._store.new_id(self.id) if body.store else f"resp_{self.id}"
        # These may be large, and are encoded here because only this method is kept off the loop.
        given = body.model_dump(include={"text", "tool_choice", "tools"}, exclude_unset=True)
        self._settings = {n: Raw(encode(given.get(n, getattr(body, n)))) for n in _ECHOED}
        self._items = _encoded(items) if body.store else None
        return [job]

    def whole(self, replies: list[Reply]) -> Iterator[bytes]:
        while delta := replies[0].read():
            self.events(replies[0], delta)
        yield self._final(replies[0])

    def opening(self, replies: list[Reply]) -> bytes:
        response = self._response("in_progress")
        return b"".join(self._event(name, response=response) for name in ("created", "in_progress"))

    def events(self, reply: Reply, delta: Delta) -> bytes:
        data = b""
        for kind, piece in delta.parts:
            if kind == "call":
                data += self._begin(self._call(reply.call_ids[self._calls], piece))
                self._calls += 1
                continue
            if kind == "reasoning" and not self._shows_reasoning:
                continue
            if kind != "arguments" and (not self._outputs or self._outputs[-1].kind != kind):
                prefix = "msg" if kind == "text" else "rs"
                data += self._begin(_Output(kind, f"{prefix}_{self.id}_{len(self._outputs)}"))
            self._outputs[-1].pieces.append(piece)
            if self._outputs[-1].kind != "custom":  # whose input is unwrapped once it is whole
                data += self._piece_event("delta", delta=piece)
        if delta.ending:
            if not self._outputs:
                data += self._begin(_Output("text", f"msg_{self.id}_0"))
            data += self._finish(_status(reply))
        return data

    def closing(self, replies: list[Reply]) -> bytes:
        return self._event(_status(replies[0]), response=Raw(self._final(replies[0])))

    def failure(self, error: EngineError) -> bytes:
        fault = {"code": "server_error", "message": str(error)}
        data = self._finish("incomplete")
        return data + self._event("failed", response=self._response("failed") | {"error": fault})

    def _earlier_items(self, id: str | None) -> list[Item]:
        if not id:
            return []
        param = "previous_response_id"
        if (stored := self._store.get(id)) is None:
            raise RequestError(
                f"{param} names no stored response. It may have been dropped to make room, or the "
                "server restarted. Send the whole conversation as input.",
                param,
                "previous_response_not_found",
            )
        if len(stored.items) > MAX_BODY_BYTES:
            raise RequestError(
                f"The conversation is past the limit of {MAX_BODY_BYTES} bytes.", param
            )
        items = parse_object(b'{"input":[%b]}' % stored.items, "The conversation")["input"]
        return convert(items, ListOf[Item], param)

    def _call(self, id: str, name: str) -> _Output:
        call = {"call_id": id, "name": name}
        tool, namespace = self._tools.origins.get(name, (None, None))
        if tool and namespace:
            call |= {"name": tool.name or "", "namespace": namespace}
        if tool and tool.type == "custom":
            return _Output("custom", f"ctc_{id}", call)
        return _Output("function", f"fc_{id}", call)

    def _begin(self, output: _Output) -> bytes:
        data = self._finish("completed")
        self._outputs.append(output)
        index = len(self._outputs) - 1
        data += self._event("output_item.added", output_index=index, item=output.item())
        if not output.call:
            data += self._event("content_part.added", **self._place(), part=output.part())
        return data

    def _finish(self, status: str) -> bytes:
        if not self._outputs:
            return b""
        output = self._outputs[-1]
        output.status = status
        if output.kind == "function":
            data = self._piece_event("done", name=output.call["name"], arguments=output.text())
        elif output.kind == "custom":
            data = self._piece_event("delta", delta=output.text())
            data += self._piece_event("done", input=output.text())
        else:
            data = self._piece_event("done", text=output.text())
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
        if output.call:
            return {"item_id": output.id, "output_index": index}
        return {"item_id": output.id, "output_index": index, "content_index": 0}

    def _event(self, name: str, /, **fields: object) -> bytes:
        if not self._streams:
            return b""
        self._sequence += 1
        return named_event(f"response.{name}", sequence_number=self._sequence - 1, **fields)

    def _final(self, reply: Reply) -> bytes:
        """The finished response. It is stored first, since a client may name it at once."""
        cut, usage = reply.ending == "length", reply.usage()
        response = self._response(_status(reply)) | {
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": usage.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
                "total_tokens": usage.total_tokens,
            },
        }
        data = encode(response)
        if self._items is not None:
            outputs = [encode(output.item()) for output in self._outputs]
            items = b",".join(filter(None, [self._items, *outputs]))
            self._store.put(self._response_id, StoredResponse(data, items))
        return data

    def _response(self, status: str) -> dict[str, Any]:
        return self._settings | {
            "id": self._response_id,
            "object": "response",
            "created_at": self.created,
            "model": self.model,
            "status": status,
            "error": None,
            "output": [output.item() for output in self._outputs],
        }


def _status(reply: Reply) -> str:
    return "incomplete" if reply.ending == "length" else "completed"


def _encoded(items: list[Item]) -> bytes:
    return b",".join([item.model_dump_json(exclude_none=True).encode() for item in items])
