"""A conversation, as clients write it, turned into the prompt that a model was trained on."""

import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from aserve.core.convert import InputModel, ListOf
from aserve.core.errors import RequestError
from aserve.text.dialects import END_THINK, THINK, recognize
from aserve.text.parser import Markup
from aserve.text.template import ChatTemplate, read_special_tokens, read_template_sources

MAX_MESSAGES = 10_000
MAX_TOOLS = 512
_TEXT_TYPES = ("text", "input_text", "output_text", "reasoning_text", "refusal")
_OWN_VARIABLES = ("chat_template", "messages", "tools", "add_generation_prompt")


class ContentPart(InputModel):
    type: str
    text: str | None = None
    refusal: str | None = None


class FunctionCall(InputModel):
    name: str
    arguments: str | dict[str, Any] | None = None


class PastCall(InputModel):
    function: FunctionCall
    id: str | None = None


class Message(InputModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | ListOf[ContentPart] | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: ListOf[PastCall] | None = None
    tool_call_id: str | None = None


class Function(InputModel):
    name: Annotated[str, Field(pattern=r"^[\w.-]+$", max_length=128)]
    description: str | None = None
    parameters: dict[str, Any] | None = None


class Tool(InputModel):
    type: str = "function"
    function: Function | None = None


class Chat(InputModel):
    """The fields of a request that make its prompt."""

    messages: Annotated[ListOf[Message], Field(min_length=1, max_length=MAX_MESSAGES)]
    tools: Annotated[ListOf[Tool], Field(max_length=MAX_TOOLS)] = []
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def functions(self) -> list[Function]:
        """Those that the model is told of."""
        for tool in self.tools:
            if tool.type != "function" or tool.function is None:
                raise RequestError(
                    f"Only function tools are supported, each with its `function`. "
                    f"This one's type is {tool.type[:80]!r}.",
                    "tools",
                )
        return [t.function for t in self.tools if t.function and self.tool_choice != "none"]

    def forced_functions(self) -> list[Function]:
        """Those among which the model has to choose, if it has to."""
        choice, functions = self.tool_choice, self.functions()
        if choice in ("auto", "none"):
            return []
        if isinstance(choice, Tool):
            if choice.function is None:
                raise RequestError(
                    f"A tool_choice of type {choice.type[:80]!r} without a `function` is not "
                    "supported. Use auto, none, required or one function.",
                    "tool_choice",
                )
            functions = [each for each in functions if each.name == choice.function.name]
        if not functions:
            raise RequestError("tool_choice asks for a function that tools lacks.", "tool_choice")
        return functions


class ChatFormat:
    def __init__(self, folder: Path) -> None:
        tokens = read_special_tokens(folder)
        plain, with_tools = read_template_sources(folder)
        self._plain = ChatTemplate(plain, tokens)
        self._with_tools = self._plain if with_tools == plain else ChatTemplate(with_tools, tokens)
        self.dialect = recognize(with_tools)
        self.thinks = THINK in plain or END_THINK in plain

    def render(self, chat: Chat) -> tuple[str, Markup]:
        """The prompt, and what the reply to it may hold."""
        for name in _OWN_VARIABLES:
            if name in chat.chat_template_kwargs:
                raise RequestError(
                    f"chat_template_kwargs cannot set {name}.", "chat_template_kwargs"
                )
        functions = chat.functions()
        template = self._with_tools if functions else self._plain
        messages = [self._message(message, template) for message in chat.messages]
        tools = [_describe(function) for function in functions]
        if tools and "tools" not in template.variables:
            self._teach(tools, messages)
        variables = {"documents": None, **chat.chat_template_kwargs} | {
            "messages": messages,
            "tools": tools or None,
            "add_generation_prompt": chat.add_generation_prompt and not chat.continue_final_message,
        }
        prompt = template.render(variables)
        if chat.continue_final_message:
            prompt = _cut_after(prompt, messages[-1]["content"])
        ending = prompt[-64:].rstrip()
        thinks = self.thinks and not ending.endswith(END_THINK)
        return prompt, Markup(
            thinking="begun" if ending.endswith(THINK) else "maybe" if thinks else "never",
            dialect=self.dialect if functions else None,
            functions=frozenset(function.name for function in functions),
            forced=bool(chat.forced_functions()),
            parallel=chat.parallel_tool_calls and not isinstance(chat.tool_choice, Tool),
        )

    def _message(self, message: Message, template: ChatTemplate) -> dict[str, Any]:
        role, content = message.role, text_of(message.content)
        if role == "developer" and not template.mentions("developer"):
            role = "system"
        if role == "tool" and not template.mentions("tool") and "tools" not in template.variables:
            role, content = "user", f"<tool_response>\n{content}\n</tool_response>"
        written: dict[str, Any] = {"role": role, "content": content}
        if message.name:
            written["name"] = message.name
        if message.tool_call_id:
            written["tool_call_id"] = self._call_id(message.tool_call_id)
        if reasoning := message.reasoning_content or message.reasoning:
            written["reasoning_content"] = reasoning
        calls = [
            (call.id or "", call.function.name, _arguments(call.function))
            for call in message.tool_calls or []
        ]
        if len(calls) > 1 and self.dialect.unmarked:  # Llama's templates refuse a second call
            written["content"] = "; ".join(self.dialect.write(n, str(a)) for _, n, a in calls)
        elif calls and "tool_calls" in template.source:
            written["tool_calls"] = [
                {
                    "id": self._call_id(id),
                    "type": "function",
                    "function": {"name": name, "arguments": arguments},
                }
                for id, name, arguments in calls
            ]
            if not content and self.dialect.name == "deepseek":
                written["content"] = None  # its older templates skip the calls otherwise
        else:
            written["content"] += "".join(self.dialect.write(n, str(a)) for _, n, a in calls)
        return written

    def _call_id(self, id: str) -> str:
        if self.dialect.name != "mistral" or re.fullmatch("[A-Za-z0-9]{9}", id):
            return id
        return hashlib.sha256(id.encode()).hexdigest()[:9]

    def _teach(self, tools: list[dict[str, Any]], messages: list[dict[str, Any]]) -> None:
        """Tell the model of its tools in the system message, since its template would not."""
        listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        example = self.dialect.write("FUNCTION_NAME", '{"PARAMETER": "VALUE"}')
        lesson = f"You can call these functions:\n{listing}\nTo call one, write:\n{example}"
        if messages[0]["role"] == "system":
            messages[0]["content"] += "\n\n" + lesson
        else:
            messages.insert(0, {"role": "system", "content": lesson})


class _Arguments(dict[str, Any]):
    """An object to templates that walk it, and JSON to those that paste it into a string."""

    def __str__(self) -> str:
        return json.dumps(self, ensure_ascii=False)

    def __radd__(self, text: str) -> str:
        return text + str(self)


def _arguments(call: FunctionCall) -> Mapping[str, Any] | str:
    if not isinstance(call.arguments, str):
        return _Arguments(call.arguments or {})
    try:
        parsed = json.loads(call.arguments or "{}")
    except (ValueError, RecursionError):
        return call.arguments  # a model wrote it, and its client is only handing it back
    return _Arguments(parsed) if isinstance(parsed, dict) else call.arguments


def text_of(content: str | list[ContentPart] | None) -> str:
    if not isinstance(content, list):
        return content or ""
    for part in content:
        if part.type not in _TEXT_TYPES:
            raise RequestError(
                f"Content of type {part.type[:80]!r} is not supported, only text.", "messages"
            )
    return "\n".join(part.text or part.refusal or "" for part in content)


def _describe(function: Function) -> dict[str, Any]:
    return {
        "type": "function",
        "function": {
            "name": function.name,
            "description": function.description or "",
            "parameters": function.parameters or {"type": "object", "properties": {}},
        },
    }


def _cut_after(prompt: str, content: str | None) -> str:
    """The prompt up to the end of its last message's text, which the model is to go on with."""
    for text in (content, (content or "").strip()):  # some templates trim it
        if text and (start := prompt.rfind(text)) >= 0:
            return prompt[: start + len(text)]
    raise RequestError("The last message has no text that can be continued.", "messages")
