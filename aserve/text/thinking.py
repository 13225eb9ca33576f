"""How a model marks its reasoning, and how a request turns reasoning on, off, up and down."""

import re
from collections.abc import Container
from dataclasses import replace
from typing import Any

from aserve.core.errors import RequestError
from aserve.text.abilities import render_turns
from aserve.text.chat import Chat
from aserve.text.dialects import TAG
from aserve.text.markup import THINK_TAGS
from aserve.text.rewrites import Abilities
from aserve.text.template import ChatTemplate
from aserve.text.turns import Turn

_KNOWN_TAGS = (THINK_TAGS, ("[THINK]", "[/THINK]"), ("<|channel>thought", "<channel|>"))
_SHOWN_TAGS = re.compile(rf"({TAG.pattern})\s*ThoughtMarker\s*({TAG.pattern})\s*AnswerMarker")
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_SWITCHES = ("enable_thinking", "thinking")
_CONTROLS = {*_SWITCHES, "reasoning_effort"}
_QUESTION = Turn("user", "text")


def find_think_tags(
    template: ChatTemplate, special_tokens: Container[str]
) -> tuple[str, str] | None:
    for opening, closing in _KNOWN_TAGS:
        if opening in template.source or closing in template.source:
            return opening, closing
    turns = [_QUESTION, Turn("assistant", "AnswerMarker", reasoning="ThoughtMarker")]
    for key in ("reasoning_content", "thinking"):
        able = Abilities(reasoning_key=key)
        if found := _SHOWN_TAGS.search(
            _rendered(template, turns, able, add_generation_prompt=False)
        ):
            return found[1], found[2]
    # Special tokens give no text, so without this the reasoning would run into the answer.
    return next((tags for tags in _KNOWN_TAGS if all(t in special_tokens for t in tags)), None)


class ThinkingControls:
    def __init__(self, template: ChatTemplate, able: Abilities, defaults: dict[str, Any]) -> None:
        self._defaults = defaults
        able = replace(able, reasoning_key=None)
        prompts = {
            effort: _rendered(template, [_QUESTION], able, reasoning_effort=effort)
            for effort in (_EFFORTS if "reasoning_effort" in template.variables else ())
        }
        self._efforts = [effort for effort, prompt in prompts.items() if prompt]
        # A template with no switch may use the effort as one.
        self._effort_for: dict[bool, str] = {}
        on, off = (_rendered(template, [_QUESTION], able, enable_thinking=b) for b in (True, False))
        if self._efforts and on == off:
            self._effort_for[False] = "none" if template.mentions("none") else "low"
            if template.mentions("none") and prompts["none"] == on:
                self._effort_for[True] = "high"

    def variables(self, chat: Chat) -> dict[str, Any]:
        """The variables that a request sets. `chat_template_kwargs` has the last word."""
        given = chat.chat_template_kwargs
        effort, thinks = chat.reasoning_effort or None, chat.enable_thinking
        if thinks is None and effort:
            thinks = effort != "none"
        # A request that says how to think, in any spelling, replaces the server's defaults for it.
        decides = effort or thinks is not None or given.keys() & _CONTROLS
        given = {
            k: v for k, v in self._defaults.items() if not (decides and k in _CONTROLS)
        } | given
        thinks = next((given[name] for name in _SWITCHES if name in given), thinks)
        variables: dict[str, Any] = {}
        if thinks is not None:
            variables = dict.fromkeys(_SWITCHES, thinks)
            if not thinks or not effort:
                effort = self._effort_for.get(bool(thinks), effort)
        if effort:
            variables["reasoning_effort"] = self._nearest(effort)
        return variables | given

    def _nearest(self, effort: str) -> str:
        """Clients send their own maker's levels, and a template refuses those that it lacks."""
        levels = [each for each in self._efforts if each != "none"]
        if effort in self._efforts or effort not in _EFFORTS or not levels:
            return effort
        wanted = _EFFORTS.index(effort)
        return min(reversed(levels), key=lambda each: abs(_EFFORTS.index(each) - wanted))


def _rendered(template: ChatTemplate, turns: list[Turn], able: Abilities, **variables: Any) -> str:
    try:
        return render_turns(template, turns, able, variables)
    except RequestError:
        return ""
