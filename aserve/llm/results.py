"""What a request gives back."""

from dataclasses import dataclass, field
from typing import Literal

Ending = Literal["stop", "length", "tool_calls", "abort"]


@dataclass(frozen=True, slots=True)
class Token:
    id: int
    text: str  # empty while a character, a tag or a possible stop string is incomplete
    logprob: float
    reasoning: str = ""

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    cached_tokens: int  # prompt tokens that the prefix cache supplied


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON, as the model wrote it


@dataclass(frozen=True, slots=True, kw_only=True)
class Completion:
    text: str
    finish_reason: Ending
    usage: Usage
    reasoning: str | None
    tool_calls: list[ToolCall]
    token_ids: list[int] = field(repr=False)  # with the stop token, if one ended the reply
    logprobs: list[float] | None = field(repr=False)
    top_logprobs: list[dict[int, float]] | None = field(repr=False)  # by token id, best first
    prompt_logprobs: list[float | None] | None = field(repr=False)  # the first token has none

    def __str__(self) -> str:
        return self.text
