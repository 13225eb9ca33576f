"""A conversation and its tools, as clients write them."""

import json
from typing import Annotated, Any, Literal

from pydantic import Field

from aserve.core.convert import InputModel, ListOf
from aserve.core.errors import RequestError

MAX_MESSAGES = 10_000
MAX_TOOLS = 512
_TEXT_TYPES = ("text", "input_text", "output_text", "reasoning_text", "refusal")
_IMAGE_TYPES = ("image_url", "input_image", "image")
_LACKING = "tool_choice asks for a function that tools lacks."

ToolName = Annotated[str, Field(pattern=r"^[\w.-]+$", max_length=128)]


class ImageUrl(InputModel):
    url: str


class ContentPart(InputModel):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: str | ImageUrl | None = None  # Responses writes the first, and Chat the second

    @property
    def is_image(self) -> bool:
        return self.type in _IMAGE_TYPES


class FunctionCall(InputModel):
    name: str
    arguments: str | dict[str, Any] | None = None


class OlderCall(FunctionCall):
    """OpenAI's older form of a message's one call."""

    name: str = ""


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
    function_call: OlderCall | None = None
    refusal: str | None = None  # what an assistant said in place of `content`
    is_error: bool | None = False  # of a tool's result

    def parts(self) -> list[ContentPart]:
        return self.content if isinstance(self.content, list) else []

    def calls(self) -> list[PastCall]:
        """Some clients write a call in both forms, or fill in an empty `function_call`."""
        if self.tool_calls or not (self.function_call and self.function_call.name):
            return [*(self.tool_calls or [])]
        return [PastCall(function=self.function_call)]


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
    reasoning_effort: Annotated[str, Field(pattern=r"^\w{0,32}$")] | None = None
    enable_thinking: bool | None = None
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def has_images(self) -> bool:
        return any(part.is_image for message in self.messages for part in message.parts())

    def functions(self) -> list[Function]:
        """The functions that the model is told of, and may call."""
        functions = [tool.as_function("tools") for tool in self.tools]
        if isinstance(self.tool_choice, AllowedTools):
            return _named(functions, self.tool_choice.allowed_tools.tools)
        return [] if self.tool_choice == "none" else functions

    def forced_functions(self) -> list[Function]:
        """The functions of which the model must call one, if `tool_choice` forces a call."""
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


def text_of(content: str | list[ContentPart] | None) -> str:
    if not isinstance(content, list):
        return content or ""
    for part in content:
        if part.type not in _TEXT_TYPES:
            raise RequestError(
                f"Content of type {part.type[:80]!r} is not supported, only text and images.",
                "messages",
            )
    return "\n".join(part.text or part.refusal or "" for part in content)
