"""Formats such as harmony, whose reply is a series of messages that each say what they hold."""

import re
from dataclasses import dataclass, replace
from functools import cached_property

from aserve.text.argument_syntax import TaggedSyntax
from aserve.text.dialects import NAME, TAG, Dialect

_RECIPIENT = re.compile(r"\bto=(?:functions\.)?([\w.-]+)")

_HEADER_MARKUP = re.compile(rf"{_RECIPIENT.pattern}|(<\|(channel|constrain)\|>\s*\w*)|<\|\w+\|>")


@dataclass(frozen=True, kw_only=True)
class Channels:
    """A message is `start header body end`. The prompt holds the first message's `start`."""

    start: str
    reasoning_header: str
    text_header: str
    call_header: str
    reasoning_sign: re.Pattern[str]  # found in the header of any reasoning
    end: str
    last_end: str = ""  # what ends the last message, before the stop token
    other_tags: tuple[str, ...] = ()  # inside headers
    other_ends: tuple[str, ...] = ()
    dialect: Dialect  # of a call's body
    single_call: bool = False  # the token that ends a call also ends the reply

    @cached_property
    def header_ends(self) -> tuple[str, ...]:
        headers = (self.reasoning_header, self.text_header, self.call_header)
        return tuple({TAG.findall(header)[-1]: None for header in headers})

    @property
    def ends(self) -> tuple[str, ...]:
        return (self.end, *self.other_ends)

    @property
    def markup(self) -> tuple[str, ...]:
        headers = (self.reasoning_header, self.text_header, self.call_header)
        return (self.start, *headers, *self.ends, *self.other_tags)

    def recipient(self, header: str) -> str | None:
        """The function that a message is addressed to."""
        found = _RECIPIENT.search(header)
        return found[1] if found and found[0] not in ("to=self", "to=user") else None

    def holds_call(self, header: str) -> bool:
        tag = TAG.findall(self.call_header)[-1]
        return bool(self.recipient(header)) or (tag in header and tag not in self.text_header)

    def is_header(self, text: str) -> bool:
        """Whether what stands before a header's last tag is markup, and not the model's words."""
        words = _HEADER_MARKUP.sub(" ", text).split()
        return len(words) <= self.holds_call(text)  # a function's name, or a type of content

    def with_headers(self, dialect: Dialect) -> Dialect:
        """For writing calls, each as a message of its own."""
        return replace(
            dialect,
            begin="",
            head=self.call_header + dialect.begin + dialect.head,
            tail=dialect.tail + dialect.end + self.last_end,
            between=self.end.removeprefix(self.last_end) + self.start,
            end="",
        )


CHANNEL_FORMATS = (
    Channels(
        start="<|start|>assistant",
        reasoning_header="<|channel|>analysis<|message|>",
        text_header="<|channel|>final<|message|>",
        call_header=f" to=functions.{NAME}<|channel|>commentary json<|message|>",
        reasoning_sign=re.compile(r"<\|channel\|>\s*analysis"),
        end="<|end|>",
        other_tags=("<|constrain|>",),
        other_ends=("<|call|>", "<|return|>"),
        dialect=Dialect(name="harmony", head="", signs=("<|channel|>", "<|message|>")),
        single_call=True,
    ),
    Channels(
        start="<|start|>assistant",
        reasoning_header=" to=self<|message|>",
        text_header=" to=user<|message|>",
        call_header=f" to={NAME}<|message|>",
        reasoning_sign=re.compile(r"\bto=self\b"),
        end="<|eom|>",
        other_ends=("<|eot|>",),
        dialect=Dialect(
            name="muse",
            begin="<atem:function_calls>\n",
            head=f'<atem:invoke name="{NAME}">\n',
            arguments=TaggedSyntax(
                before_key='<atem:parameter name="',
                before_string='">',
                before_other='">',
                after_value="</atem:parameter>\n",
            ),
            tail="</atem:invoke>\n",
            end="</atem:function_calls>",
            signs=("<atem:invoke", "<|message|>"),
        ),
    ),
    Channels(
        start="<|message_model|>",
        reasoning_header="<|content_thinking|>",
        text_header="<|content_text|>",
        call_header=f"{NAME}<|content_invoke_tool_json|>",
        reasoning_sign=re.compile(r"<\|content_thinking\|>"),
        end="<|end_message|>",
        last_end="<|end_message|>",
        other_ends=("<|content_model_end_sampling|>",),
        dialect=Dialect(
            name="inkling",
            head=f'{{"name":"{NAME}","args":',
            compact_json=True,
            tail="}",
            signs=("<|message_model|>", "<|content_invoke_tool_json|>"),
        ),
    ),
)
