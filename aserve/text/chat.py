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
_LACKING = "tool_choice asks for a function that tools lacks."

ToolName = Annotated[str, Field(pattern=r"^[\w.-]+$", max_length=128)]


class ContentPart(InputModel):
    type: str
    text: str | None = None
    refusal: str | None = None


class FunctionCall(InputModel):
    name: str
    arguments: str | dict[str, Any] | None = None


class CustomCall(InputModel):
    name: str
    input: str = ""


class PastCall(InputModel):
    function: FunctionCall | None = None
    custom: CustomCall | None = None
    id: str | None = None

    def as_function(self) -> FunctionCall:
        if self.custom:
            return FunctionCall(name=self.custom.name, arguments={"input": self.custom.input})
        if self.function is None:
            raise RequestError("A tool call needs its `function` or its `custom`.", "messages")
        return self.function


class Message(InputModel):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | ListOf[ContentPart] | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: ListOf[PastCall] | None = None
    tool_call_id: str | None = None
    function_call: FunctionCall | None = None  # OpenAI's older form of one call
    is_error: bool = False  # of a tool's result

    def calls(self) -> list[PastCall]:
        older = [PastCall(function=self.function_call)] if self.function_call else []
        return [*(self.tool_calls or []), *older]


class Function(InputModel):
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class InputGrammar(InputModel):
    syntax: Literal["lark", "regex"] = "lark"
    definition: str | None = None


class InputFormat(InputGrammar):
    """Chat Completions nests the grammar's fields, and Responses does not."""

    type: Literal["text", "grammar"] = "text"
    grammar: InputGrammar | None = None


class CustomTool(InputModel):
    """A tool that takes free text. To the model it is a function of one string, `input`."""

    name: ToolName
    description: str | None = None
    format: InputFormat | None = None

    def as_function(self) -> Function:
        text = {"type": "string", "description": "The tool's whole input, as plain text."}
        if self.format and (grammar := self.format.grammar or self.format).definition:
            text["description"] += f" It follows this {grammar.syntax} grammar:\n"
            text["description"] += grammar.definition
        parameters = {"type": "object", "properties": {"input": text}, "required": ["input"]}
        return Function(name=self.name, description=self.description, parameters=parameters)


class Tool(InputModel):
    type: str = "function"
    function: Function | None = None
    custom: CustomTool | None = None

    def as_function(self, param: str) -> Function:
        if self.type == "function" and self.function:
            return self.function
        if self.type == "custom" and self.custom:
            return self.custom.as_function()
        raise RequestError(
            "Only function tools and custom tools are supported, each with its `function` or "
            f"`custom`. This one's type is {self.type[:80]!r}.",
            param,
        )


class ToolSubset(InputModel):
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[ListOf[Tool], Field(max_length=MAX_TOOLS)]


class AllowedTools(InputModel):
    type: Literal["allowed_tools"]
    allowed_tools: ToolSubset


class Chat(InputModel):
    """The fields of a request that make its prompt."""

    messages: Annotated[ListOf[Message], Field(min_length=1, max_length=MAX_MESSAGES)]
    tools: Annotated[ListOf[Tool], Field(max_length=MAX_TOOLS)] = []
    tool_choice: Literal["auto", "none", "required"] | AllowedTools | Tool = "auto"
    parallel_tool_calls: bool = True
    documents: Annotated[ListOf[dict[str, Any]], Field(max_length=MAX_MESSAGES)] = []
    reasoning_effort: Annotated[str, Field(pattern=r"^\w{1,32}$")] | None = None
    enable_thinking: bool | None = None
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def functions(self) -> list[Function]:
        """Those that the model is told of, and may call."""
        functions = [tool.as_function("tools") for tool in self.tools]
        if isinstance(self.tool_choice, AllowedTools):
            return _named(functions, self.tool_choice.allowed_tools.tools)
        return [] if self.tool_choice == "none" else functions

    def forced_functions(self) -> list[Function]:
        """Those among which the model has to choose, if it has to."""
        choice = self.tool_choice
        if isinstance(choice, Tool):
            return _named(self.functions(), [choice])
        if (
            choice.allowed_tools.mode if isinstance(choice, AllowedTools) else choice
        ) != "required":
            return []
        if functions := self.functions():
            return functions
        raise RequestError(_LACKING, "tool_choice")


def _named(functions: list[Function], references: list[Tool]) -> list[Function]:
    names = {tool.as_function("tool_choice").name for tool in references}
    if names - {function.name for function in functions}:
        raise RequestError(_LACKING, "tool_choice")
    return [function for function in functions if function.name in names]


def custom_input(arguments: str) -> str:
    """The text that a call gives a custom tool. Arguments of another shape are that text."""
    try:
        (text,) = json.loads(arguments, strict=False).values()
        return text.encode().decode() if isinstance(text, str) else arguments
    except (ValueError, AttributeError, RecursionError):
        return arguments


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
        if chat.documents and "documents" not in template.variables:
            listing = "\n".join(json.dumps(each, ensure_ascii=False) for each in chat.documents)
            _instruct(messages, f"You can use these documents:\n{listing}")
        variables = _settings(chat) | {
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
        role = "tool" if role == "function" else role
        content = f"Error: {content}" if message.is_error else content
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
            (call.id or "", call.as_function().name, _arguments(call.as_function()))
            for call in message.calls()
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
        _instruct(messages, lesson)


def _instruct(messages: list[dict[str, Any]], text: str) -> None:
    if messages[0]["role"] == "system":
        messages[0]["content"] += "\n\n" + text
    else:
        messages.insert(0, {"role": "system", "content": text})


def _settings(chat: Chat) -> dict[str, Any]:
    """The variables that a request sets, under each name that templates have for them."""
    settings: dict[str, Any] = {"documents": chat.documents or None}
    thinks = chat.enable_thinking
    if chat.reasoning_effort:
        settings["reasoning_effort"] = chat.reasoning_effort
        thinks = chat.reasoning_effort != "none" if thinks is None else thinks
    given = chat.chat_template_kwargs
    if (thinks := given.get("enable_thinking", given.get("thinking", thinks))) is not None:
        settings |= {"enable_thinking": thinks, "thinking": thinks}
    return settings | given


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
