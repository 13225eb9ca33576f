"""What to look for in one reply, and the parts that it is split into."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from aserve.text.channels import Channels
from aserve.text.dialects import Dialect

# A `call` holds a function's name. The `arguments` after it belong to that call.
Kind = Literal["text", "reasoning", "call", "arguments"]
Part = tuple[Kind, str]
Thinking = Literal["never", "maybe", "begun"]  # `begun`: the prompt opened the reasoning
THINK_TAGS = ("<think>", "</think>")


@dataclass(frozen=True, kw_only=True)
class Markup:
    thinking: Thinking = "never"
    think_tags: tuple[str, str] = THINK_TAGS
    channels: Channels | None = None  # takes the place of `think_tags`
    continued: bool = False  # the prompt ends inside the assistant's text
    dialect: Dialect | None = None
    functions: Mapping[str, dict[str, Any]] = field(default_factory=dict)  # their schemas
    forced: bool = False  # a grammar makes the whole answer calls
    constrained: bool = False  # a grammar makes the whole answer calls, or a format
    parallel: bool = True  # if not, calls after the first are dropped

    @property
    def is_plain(self) -> bool:
        return self.thinking == "never" and self.dialect is None and self.channels is None

    @property
    def tags(self) -> tuple[str, ...]:
        """A special token that occurs in any of these has to reach the parser as text."""
        own = self.channels.markup if self.channels else self.think_tags
        return (*own, *(self.dialect.markup if self.dialect else ()))
