"""Find out what a template renders, by giving it conversations in which each part is a marker."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product
from typing import Any

from aserve.core.errors import RequestError
from aserve.text.dialects import Dialect
from aserve.text.rewrites import Abilities, rewrite
from aserve.text.template import ChatTemplate
from aserve.text.turns import Arguments, Call, Turn

_MARKER = re.compile(r"Part(\d+)x(\d+)x")
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string"}}, "required": ["key"]}
_TOOL = {"name": "probe", "description": "ToolMarker", "parameters": _PARAMETERS}
_TOOLS = [{"type": "function", "function": _TOOL}]
_DOCUMENTS = [{"title": "Title", "text": "DocumentMarker"}]

_SYSTEM, _DEVELOPER, _USER, _ANSWER = (
    Turn(role, "text") for role in ("system", "developer", "user", "assistant")
)
_CALLS = tuple(Call(f"abcdefgh{n}", "probe", Arguments(key="value")) for n in (1, 2))
_RESULT, _OTHER_RESULT = (Turn("tool", "text", call_id=c.id, name=c.name) for c in _CALLS)
_CALLING = Turn("assistant", calls=_CALLS[:1])
_EXPLAINING = replace(_CALLING, text="text", reasoning="text")
_SAMPLES = (
    [_SYSTEM, _USER, _ANSWER, _USER],
    [_DEVELOPER, _USER],
    [_SYSTEM, _DEVELOPER, _SYSTEM, _USER],
    [_SYSTEM, _USER, _DEVELOPER, _USER, _ANSWER, _SYSTEM, _USER],
    [_USER, _USER, _ANSWER, _ANSWER, _USER],
    [_USER, Turn("assistant"), _USER],
    [_USER, _CALLING, _RESULT, _USER],
    [_USER, replace(_CALLING, calls=_CALLS), _RESULT, _OTHER_RESULT],
    [_USER, _EXPLAINING, _RESULT, replace(_EXPLAINING, calls=_CALLS[1:]), _OTHER_RESULT, _ANSWER],
    [_USER, replace(_CALLING, calls=(replace(_CALLS[0], arguments="{"),)), _RESULT],
    [_USER, _ANSWER, _RESULT],
)
_SIMPLE = (
    "system", "developer", "several_systems", "later_system", "repeated_roles", "empty_turns",
)  # fmt: skip


def render_turns(
    template: ChatTemplate, turns: list[Turn], able: Abilities, variables: Mapping[str, Any]
) -> str:
    messages = [turn.as_message(able.content_parts, able.reasoning_key) for turn in turns]
    defaults = {"tools": None, "documents": None, "add_generation_prompt": True}
    return template.render({**defaults, **variables, "messages": messages})


def first_lost(
    template: ChatTemplate, turns: list[Turn], able: Abilities, variables: Mapping[str, Any]
) -> Turn | None:
    """The first turn of which the template drops a text or a call, or that it puts out of order.

    Reasoning is not looked for, since templates drop that of earlier turns on purpose.
    """
    marked = [_marked(turn, index) for index, turn in enumerate(turns)]
    places: dict[tuple[int, int], int] = {}
    for found in _MARKER.finditer(render_turns(template, marked, able, variables)):
        places.setdefault((int(found[1]), int(found[2])), found.start())
    reached = 0
    for index, turn in enumerate(turns):
        parts = range(0 if turn.text else 1, len(turn.calls) + 1)
        own = [places.get((index, part), -1) for part in parts]
        movable = turn.role in ("system", "developer")  # templates gather these in one place
        if min(own, default=reached) < (0 if movable else reached):
            return turn
        reached = reached if movable else max(own, default=reached)
    return None


def _marked(turn: Turn, index: int) -> Turn:
    def mark(call: Call, part: int) -> Call:
        marker = f"Part{index}x{part}x"
        faulty = isinstance(call.arguments, str)
        return Call(call.id, call.name, marker if faulty else Arguments(key=marker))

    calls = tuple(mark(call, part) for part, call in enumerate(turn.calls, 1))
    text, reasoning = turn.text and f"Part{index}x0x", turn.reasoning and "reasoning"
    return Turn(turn.role, text, calls, reasoning, turn.call_id, turn.name)


def wants_content_parts(template: ChatTemplate) -> bool:
    """Templates for images skip or refuse a content that is a string."""
    turns = [_USER, _ANSWER, _USER]
    return not _keeps(template, turns, Abilities()) and _keeps(
        template, turns, Abilities(content_parts=True)
    )


def probe_abilities(
    template: ChatTemplate, dialect: Dialect, *, own_calls: bool, channels: bool
) -> Abilities:
    """Start from none, and add each ability with which the template loses no further sample.

    Without `own_calls`, the template's way of writing calls is not to be used.
    """
    able = Abilities(content_parts=wants_content_parts(template))
    able = replace(able, reasoning_key=_reasoning_key(template, able))
    intact = [each for each in _SAMPLES if _keeps(template, rewrite(each, able, dialect), able)]

    def adopt(**changes: Any) -> bool:
        nonlocal able
        trial = replace(able, **changes)
        if all(_keeps(template, rewrite(each, trial, dialect), trial) for each in intact):
            able = trial
        return able is trial

    for name in _SIMPLE:
        # A template may print any role that it is given, though its model knows only some.
        if name != "developer" or template.mentions("developer"):
            adopt(**{name: True})
    results = template.mentions("tool") or "tools" in template.variables
    if not (own_calls and any(adopt(results=results, **way) for way in _ways_to_call(channels))):
        adopt(results=results)
    for name in ("faulty_arguments", "lone_results", "user_after_result"):
        adopt(**{name: True})

    def lists(variable: str, value: object, marker: str) -> bool:
        openings = (rewrite(turns, able, dialect) for turns in ([_USER], [_SYSTEM, _USER]))
        return all(_shows(template, turns, able, {variable: value}, marker) for turns in openings)

    return replace(
        able,
        tools=own_calls and lists("tools", _TOOLS, "ToolMarker"),
        documents=lists("documents", _DOCUMENTS, "DocumentMarker"),
    )


def _reasoning_key(template: ChatTemplate, able: Abilities) -> str | None:
    variables = {"add_generation_prompt": False, "enable_thinking": True}
    for key, turn in product(("reasoning_content", "thinking", "reasoning"), (_ANSWER, _CALLING)):
        turns = [_USER, replace(turn, reasoning="ThoughtMarker")]
        if _shows(template, turns, replace(able, reasoning_key=key), variables, "ThoughtMarker"):
            return key
    return None


def _ways_to_call(channels: bool) -> Iterator[dict[str, bool]]:
    """Best first. A call in a format with channels cannot be written into a turn's text."""
    splitting = (True,) if channels else (False, True)
    for parallel, text, splits in product((True, False), (True, False), splitting):
        yield dict(calls=True, parallel_calls=parallel, text_with_calls=text, splits_calls=splits)


def _keeps(template: ChatTemplate, turns: list[Turn], able: Abilities) -> bool:
    try:
        return first_lost(template, turns, able, {}) is None
    except RequestError:
        return False


def _shows(
    template: ChatTemplate,
    turns: list[Turn],
    able: Abilities,
    variables: Mapping[str, Any],
    marker: str,
) -> bool:
    try:
        return marker in render_turns(template, turns, able, variables)
    except RequestError:
        return False
