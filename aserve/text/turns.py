"""A conversation in the form in which it is rewritten for a template, and then given to it."""

import json
import re
import secrets
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from aserve.text.chat import FunctionCall, Message, text_of
from aserve.text.dialects import Dialect, call_id_for

# In a turn's text, an image is a mark with its index. So no rewrite has to know of images.
_IMAGE = f"Image{secrets.token_hex(12)}x"
IMAGE_MARK = re.compile(rf"{_IMAGE}(\d+)x")


def image_mark(index: int) -> str:
    return f"{_IMAGE}{index}x"


class Arguments(dict[str, Any]):
    """An object to templates that walk it, and JSON to those that paste it into a string."""

    def __str__(self) -> str:
        return json.dumps(self, ensure_ascii=False)

    def __radd__(self, text: str) -> str:
        return text + str(self)


@dataclass(frozen=True, slots=True)
class Call:
    id: str
    name: str
    arguments: Arguments | str  # a string is what a model wrote in place of a JSON object


@dataclass(frozen=True, slots=True)
class Turn:
    role: str
    text: str = ""
    calls: tuple[Call, ...] = ()
    reasoning: str = ""
    call_id: str = ""  # of the call that a tool's result answers
    name: str = ""

    def as_message(self, content_parts: bool, reasoning_key: str | None) -> dict[str, Any]:
        calls = [
            {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
            for c in self.calls
        ]
        optional = {"name": self.name, "tool_call_id": self.call_id, "tool_calls": calls}
        if reasoning_key:
            optional[reasoning_key] = self.reasoning
        content = [{"type": "text", "text": self.text}] if content_parts else self.text
        if _IMAGE in self.text:
            pieces = enumerate(IMAGE_MARK.split(self.text))  # every second one is a mark's index
            content = [
                {"type": "image"} if n % 2 else {"type": "text", "text": text}
                for n, text in pieces
                if text
            ]
        given = {key: value for key, value in optional.items() if value}
        return {"role": self.role, "content": content, **given}


def read_turns(messages: Iterable[Message], dialect: Dialect) -> list[Turn]:
    """Each result gets its call's id and name, and results come in the order of their calls.

    Many templates write neither, and leave the model to pair them by position.
    """
    turns: list[Turn] = []
    numbered: list[tuple[int, Turn]] = []  # the results since the last other message
    unanswered: dict[str, tuple[int, Call]] = {}  # by the id that the client gave
    count = 0
    for message in messages:
        text = text_of(message.content or message.refusal)
        if message.role in ("tool", "function"):
            id = message.tool_call_id or next(iter(unanswered), "")
            unknown = Call(id and call_id_for(dialect, id, "", count), message.name or "", "")
            index, call = unanswered.pop(id, (count, unknown))
            text = f"Error: {text}" if message.is_error else text
            numbered.append((index, Turn("tool", text, call_id=call.id, name=call.name)))
            continue
        turns += _in_order(numbered)
        numbered, calls = [], []
        unanswered = {} if message.calls() else unanswered
        for past in message.calls():
            function, id = past.as_function(), past.id or f"call{count:05}"
            own_id = call_id_for(dialect, id, function.name, count)
            calls.append(Call(own_id, function.name, _arguments(function)))
            unanswered.setdefault(id, (count, calls[-1]))
            count += 1
        reasoning = message.reasoning_content or message.reasoning or ""
        turns.append(Turn(message.role, text, tuple(calls), reasoning, name=message.name or ""))
    return turns + _in_order(numbered)


def _in_order(numbered: list[tuple[int, Turn]]) -> list[Turn]:
    return [turn for _, turn in sorted(numbered, key=lambda each: each[0])]


def _arguments(call: FunctionCall) -> Arguments | str:
    if not isinstance(call.arguments, str):
        return Arguments(call.arguments or {})
    try:
        parsed = json.loads(call.arguments or "{}", strict=False)
    except (ValueError, RecursionError):
        return call.arguments
    return Arguments(parsed) if isinstance(parsed, dict) else call.arguments
