"""The body of Anthropic's Messages API, and the chat that it stands for."""

import logging
import re
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import Field

from aserve.core.convert import InputModel, ListOf, convert
from aserve.core.errors import RequestError
from aserve.llm.params import Stops
from aserve.server.bodies import GenerationBody, Unsupported
from aserve.server.wire import encode
from aserve.text.chat import MAX_MESSAGES, Chat, ContentPart, FunctionCall, Message, PastCall

logger = logging.getLogger(__name__)
# Claude Code's holds a nonce, and would keep all that follows out of the prefix cache.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_HOSTED_TOOLS = ("web_search_", "web_fetch_", "code_execution_", "tool_search_tool_")


class DocumentSource(InputModel):
    """Of a document or of an image."""

    type: str | None = None
    data: str | None = None
    url: str | None = None
    content: "str | ListOf[Block] | None" = None


class Block(InputModel):
    """A content block of any type."""

    type: str
    text: str | None = None
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    tool_use_id: str | None = None
    is_error: bool | None = None
    content: "str | ListOf[Block] | None" = None
    tool_name: str | None = None
    source: str | DocumentSource | None = None
    title: str | None = None
    context: str | None = None


class Turn(InputModel):
    role: Literal["user", "assistant", "system"]
    content: str | ListOf[Block]

    def blocks(self) -> list[Block]:
        content = self.content
        return [Block(type="text", text=content)] if isinstance(content, str) else content


class AnthropicTool(InputModel):
    name: str
    type: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: ListOf[dict[str, Any]] | None = None
    strict: bool | None = None


class AnthropicToolChoice(InputModel):
    type: Literal["auto", "any", "none", "tool"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingConfig(InputModel):
    type: str | None = None


class OutputConfig(InputModel):
    format: dict[str, Any] | None = None
    effort: str | None = None


class MessagesPrompt(InputModel):
    """The fields that make the prompt, which are all that `count_tokens` reads."""

    messages: Annotated[ListOf[Turn], Field(max_length=MAX_MESSAGES)]
    system: str | ListOf[Block] = ""
    tools: ListOf[AnthropicTool] = []
    tool_choice: AnthropicToolChoice = Field(default_factory=AnthropicToolChoice)
    thinking: ThinkingConfig = Field(default_factory=ThinkingConfig)
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    enable_thinking: bool | None = None
    chat_template_kwargs: dict[str, Any] = {}

    mcp_servers: Unsupported = None

    def has_images(self) -> bool:
        blocks = [block for turn in self.messages for block in turn.blocks()]
        blocks += [each for b in blocks if isinstance(b.content, list) for each in b.content]
        return any(block.type == "image" for block in blocks)

    def chat(self) -> Chat:
        system = [text for each in _texts(self.system) if (text := _BILLING_HEADER.sub("", each))]
        messages = [Message(role="system", content=_parts(system))] if system else []
        # Anthropic joins consecutive turns of one role, and some templates insist on that.
        for _, turns in groupby(self.messages, lambda turn: turn.role):
            messages += _messages([*turns])
        choice, last = self.tool_choice, messages[-1] if messages else None
        thinks = self.thinking.type
        choices = {"any": "required", "tool": {"function": {"name": choice.name}}}
        fields = {
            "messages": messages,
            "tools": [_function(tool) for tool in self._client_tools()],
            "tool_choice": choices.get(choice.type, choice.type),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "enable_thinking": thinks != "disabled" if thinks else self.enable_thinking,
            "reasoning_effort": self.output_config.effort,
            "chat_template_kwargs": self.chat_template_kwargs,
            # A last turn of the assistant's is the beginning of its reply.
            "continue_final_message": bool(last and last.role == "assistant" and last.content),
        }
        return convert(fields, Chat)

    def _client_tools(self) -> list[AnthropicTool]:
        """Without those that Anthropic's own servers run."""
        hosted = {t.name: t.type for t in self.tools if (t.type or "").startswith(_HOSTED_TOOLS)}
        kept, choice = [tool for tool in self.tools if tool.name not in hosted], self.tool_choice
        if hosted:
            kinds = ", ".join(map(str, hosted.values()))[:200]
            if choice.name in hosted or (choice.type == "any" and not kept):
                raise RequestError(f"Hosted tools are not supported: {kinds}.", "tool_choice")
            logger.info("Hosted tools are not supported, and are left out: %r.", kinds)
        return kept


class MessagesBody(GenerationBody, MessagesPrompt):
    stop_sequences: Stops = []
    output_format: dict[str, Any] | None = None

    compaction: Unsupported = None
    container: Unsupported = None
    thread: Unsupported = None

    def model_post_init(self, context: Any) -> None:
        self.refuse_logprobs()
        self.stop = self.stop_sequences or self.stop
        super().model_post_init(context)
        if wanted := self.output_config.format or self.output_format:
            self.set_format(wanted | {"json_schema": wanted})

    def needs_grammar(self) -> bool:
        return super().needs_grammar() or self.tool_choice.type in ("any", "tool")


def _function(tool: AnthropicTool) -> dict[str, Any]:
    if tool.type not in (None, "custom"):
        raise RequestError(f"Tools of type {tool.type[:80]!r} are not supported.", "tools")
    examples = [f"Example input: {encode(each).decode()}" for each in tool.input_examples or []]
    description = "\n".join(filter(None, [tool.description, *examples]))
    function = {"name": tool.name, "description": description, "parameters": tool.input_schema}
    return {"function": function | {"strict": tool.strict}}


def _messages(turns: list[Turn]) -> list[Message]:
    """Turns of one role as one message, after one for each tool result."""
    role = turns[0].role
    if len(turns) == 1 and isinstance(turns[0].content, str):
        return [Message(role=role, content=turns[0].content)]
    results, parts, calls, thoughts = [], [], [], []
    for block in (block for turn in turns for block in turn.blocks()):
        if block.type == "tool_use":
            function = FunctionCall(name=block.name or "", arguments=block.input)
            calls.append(PastCall(function=function, id=block.id))
        elif block.type == "tool_result":
            content, id, failed = block.content or "", block.tool_use_id, block.is_error
            given = _parts([content]) if isinstance(content, str) else [*map(_part, content)]
            results.append(
                Message(role="tool", content=given, tool_call_id=id, is_error=bool(failed))
            )
        elif block.type in ("thinking", "redacted_thinking"):
            thoughts.append(block.thinking or "")
        else:
            parts.append(_part(block))
    if results and not parts and not calls:
        return results
    own = Message(role=role, content=parts, reasoning="".join(thoughts), tool_calls=calls)
    return [*results, own]


def _part(block: Block) -> ContentPart:
    if block.type != "image":
        return ContentPart(type="text", text=_text(block))
    source = block.source if isinstance(block.source, DocumentSource) else DocumentSource()
    if source.type not in ("base64", "url"):
        raise RequestError("An image needs a source of type base64 or url.", "messages")
    url = source.url if source.type == "url" else f"data:;base64,{source.data or ''}"
    return ContentPart(type="image", image_url=url)


def _parts(texts: list[str]) -> list[ContentPart]:
    return [ContentPart(type="text", text=text) for text in texts]


def _texts(content: str | list[Block] | None) -> list[str]:
    return [*map(_text, content)] if isinstance(content, list) else [content or ""]


def _text(block: Block) -> str:
    """A block as the model reads it."""
    kind, source = block.type, block.source
    if kind in ("text", "input_text", "output_text"):
        return block.text or ""
    if kind == "tool_reference":  # deferred tools are in the prompt from the start
        return f"The tool {block.tool_name} is available."
    if kind == "search_result" and isinstance(source, str):
        return _labelled(kind, block.content, source=source, title=block.title)
    if kind == "document" and isinstance(source, DocumentSource):
        if source.type in ("text", "content"):
            content = source.data or source.content
            return _labelled(kind, content, title=block.title, context=block.context)
        kind = f"document with a {source.type} source"
    only = "here, only text" if kind == "image" else "in a message, only text and images"
    raise RequestError(f"Content of type {kind[:80]!r} is not supported {only}.", "messages")


def _labelled(tag: str, content: str | list[Block] | None, **labels: str | None) -> str:
    lines = [f"<{name}>{value}</{name}>" for name, value in labels.items() if value]
    return "\n".join([f"<{tag}>", *lines, *_texts(content), f"</{tag}>"])
