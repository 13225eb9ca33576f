"""The body of OpenAI's Responses API, and the chat that it stands for."""

from typing import Any, Literal

from pydantic import Field, field_validator

from aserve.core.convert import InputModel, ListOf, convert
from aserve.core.errors import RequestError
from aserve.llm.params import Natural
from aserve.server.bodies import GenerationBody, Unsupported
from aserve.server.responses_tools import ResponsesTool, ToolSet, flat_name
from aserve.text.chat import MAX_MESSAGES, Chat, ContentPart, FunctionCall, Message, PastCall


class Item(InputModel):
    """An input item of any type."""

    type: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | ListOf[ContentPart] | None = None
    summary: ListOf[ContentPart] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | None = None
    input: str | None = None
    output: str | ListOf[ContentPart] | None = None
    tools: ListOf[ResponsesTool] | None = None


class TextSettings(InputModel, extra="allow"):
    format: dict[str, Any] | None = None


class ReasoningSettings(InputModel):
    effort: str | None = None


class ResponsesBody(GenerationBody):
    input: str | ListOf[Item]
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: Natural | None = None
    tools: ListOf[ResponsesTool] = []
    tool_choice: str | ResponsesTool = "auto"
    parallel_tool_calls: bool = True
    text: TextSettings | None = None
    reasoning: ReasoningSettings = Field(default_factory=ReasoningSettings)
    include_reasoning: bool = True
    include: ListOf[str] = []
    metadata: Any = None
    truncation: Literal["disabled"] = "disabled"
    reasoning_effort: str | None = None
    enable_thinking: bool | None = None
    documents: ListOf[dict[str, Any]] = []
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    background: Unsupported = None
    conversation: Unsupported = None
    enable_response_messages: Unsupported = None
    previous_input_messages: Unsupported = None
    prompt: Unsupported = None

    @field_validator("input", mode="before")
    @classmethod
    def _refuse_huge(cls, items: Any) -> Any:
        """Before a model is made of each item, which takes a kilobyte."""
        if isinstance(items, list) and len(items) > MAX_MESSAGES:
            roles = (item.get("role") for item in items if isinstance(item, dict))
            if sum(role not in (None, "assistant") for role in roles) > MAX_MESSAGES:
                raise ValueError(f"It has more messages than the limit of {MAX_MESSAGES}")
        return items

    def model_post_init(self, context: Any) -> None:
        self.refuse_logprobs()
        if "message.output_text.logprobs" in self.include:
            raise RequestError("Logprobs are not supported here. Use chat completions.", "include")
        if self.max_output_tokens is not None:
            self.max_tokens = self.max_output_tokens
        super().model_post_init(context)
        if self.text and (wanted := self.text.format):
            self.set_format(wanted | {"json_schema": wanted})

    def needs_grammar(self) -> bool:
        return super().needs_grammar() or self.tool_choice not in ("auto", "none")

    def has_images(self) -> bool:
        """Also true with `previous_response_id`, since the stored conversation may have images."""
        contents = (each for item in self.items() for each in (item.content, item.output))
        parts = (part for each in contents if isinstance(each, list) for part in each)
        return bool(self.previous_response_id) or any(part.is_image for part in parts)

    def items(self) -> list[Item]:
        return [Item(content=self.input)] if isinstance(self.input, str) else self.input

    def chat(self, items: list[Item]) -> tuple[Chat, ToolSet]:
        """`items` is the whole conversation, with what earlier responses held."""
        added = [tool for i in items if i.type == "additional_tools" for tool in i.tools or []]
        tools = ToolSet([*self.tools, *added])
        system = [Message(role="system", content=self.instructions)] if self.instructions else []
        fields = {
            "messages": system + _messages(items),
            "tools": tools.for_chat,
            "tool_choice": tools.choice_for_chat(self.tool_choice),
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning_effort": self.reasoning.effort or self.reasoning_effort,
            "enable_thinking": self.enable_thinking,
            "documents": self.documents,
            "chat_template_kwargs": self.chat_template_kwargs,
            "add_generation_prompt": self.add_generation_prompt,
            "continue_final_message": self.continue_final_message,
        }
        return convert(fields, Chat), tools


def _messages(items: list[Item]) -> list[Message]:
    messages: list[Message] = []

    def assistant_turn() -> Message:
        """Reasoning, text and calls are separate items here, and one message to a template."""
        if not messages or messages[-1].role != "assistant":
            messages.append(Message(role="assistant"))
        return messages[-1]

    for item in items:
        if item.type in ("function_call", "custom_tool_call"):
            turn = assistant_turn()
            turn.tool_calls = turn.tool_calls or []
            turn.tool_calls.append(_call(item))
        elif item.type in ("function_call_output", "custom_tool_call_output"):
            messages.append(Message(role="tool", content=item.output, tool_call_id=item.call_id))
        elif item.type == "reasoning":
            turn, thought = assistant_turn(), item.content or item.summary or []
            texts = [thought] if isinstance(thought, str) else [part.text for part in thought]
            turn.reasoning = "\n".join(filter(None, [turn.reasoning, *texts]))
        elif item.type == "additional_tools":
            continue
        elif item.type and item.type != "message":
            raise RequestError(f"Input of type {item.type[:80]!r} is not supported.", "input")
        elif item.role == "assistant" and not assistant_turn().content:
            messages[-1].content = item.content
        else:
            messages.append(Message(role=item.role or "user", content=item.content))
    return messages


def _call(item: Item) -> PastCall:
    custom = item.type == "custom_tool_call"  # to the model, a function of one string
    arguments = {"input": item.input or ""} if custom else item.arguments
    function = FunctionCall(name=flat_name(item.name, item.namespace), arguments=arguments)
    return PastCall(function=function, id=item.call_id)
