"""Rewrite the parts of a conversation that a template would drop or refuse."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby

from aserve.text.dialects import Dialect
from aserve.text.turns import Arguments, Call, Turn

_INSTRUCTING = ("system", "developer")


@dataclass(frozen=True, kw_only=True)
class Abilities:
    """What a template renders. The defaults are only user and assistant turns that alternate."""

    content_parts: bool = False  # it wants a list of parts for each content
    reasoning_key: str | None = None
    tools: bool = False
    documents: bool = False
    system: bool = False
    developer: bool = False
    several_systems: bool = False
    later_system: bool = False
    repeated_roles: bool = False
    empty_turns: bool = False
    calls: bool = False
    parallel_calls: bool = False
    text_with_calls: bool = False
    splits_calls: bool = False  # a turn that it cannot render becomes several, rather than text
    faulty_arguments: bool = False
    results: bool = False
    lone_results: bool = False  # that follow no call
    user_after_result: bool = False


def rewrite(turns: list[Turn], able: Abilities, dialect: Dialect) -> list[Turn]:
    """The same conversation in a form that a template with these abilities renders whole."""
    if not able.empty_turns:
        turns = [t for t in turns if t.role != "assistant" or t.text or t.calls]
    turns = list(_results(turns, able))
    turns = list(_calls(turns, able, dialect))
    turns = _instructions(turns, able)
    return list(_neighbours(turns, able))


def _results(turns: list[Turn], able: Abilities) -> Iterator[Turn]:
    after_call = False
    for turn in turns:
        if turn.role != "tool":
            after_call = bool(turn.calls)
        elif not able.results or not (after_call or able.lone_results):
            turn = Turn("user", f"<tool_response>\n{turn.text}\n</tool_response>")
        yield turn


def _calls(turns: list[Turn], able: Abilities, dialect: Dialect) -> Iterator[Turn]:
    waiting: list[Call] = []  # of a turn that was split. Each goes just before its result.
    for turn in turns:
        if turn.role != "tool":
            yield from (Turn("assistant", calls=(call,)) for call in waiting)
            waiting = []
        elif (ids := [call.id for call in waiting]) and turn.call_id in ids:
            due = ids.index(turn.call_id) + 1
            yield from (Turn("assistant", calls=(call,)) for call in waiting[:due])
            del waiting[:due]
        if not turn.calls:
            yield turn
            continue
        too_many = len(turn.calls) > 1 and not able.parallel_calls
        unwanted_text = turn.text and not able.text_with_calls
        if not able.calls or ((too_many or unwanted_text) and not able.splits_calls):
            calls = turn.calls if dialect.arguments is None else map(_with_object, turn.calls)
            written = dialect.write_all((call.name, str(call.arguments)) for call in calls)
            gap = "\n" if turn.text and dialect.unmarked else ""
            yield replace(turn, text=turn.text + gap + written, calls=())
            continue
        if not able.faulty_arguments:
            turn = replace(turn, calls=tuple(map(_with_object, turn.calls)))
        if unwanted_text:
            yield replace(turn, calls=())
            turn = Turn("assistant", calls=turn.calls)
        if too_many:
            turn, waiting = replace(turn, calls=turn.calls[:1]), list(turn.calls[1:])
        yield turn
    yield from (Turn("assistant", calls=(call,)) for call in waiting)


def _with_object(call: Call) -> Call:
    if isinstance(call.arguments, str):
        return replace(call, arguments=Arguments(invalid_json=call.arguments))
    return call


def _instructions(turns: list[Turn], able: Abilities) -> list[Turn]:
    if not able.developer:
        turns = [replace(t, role="system") if t.role == "developer" else t for t in turns]
    count = next((i for i, turn in enumerate(turns) if turn.role not in _INSTRUCTING), len(turns))
    first, rest = turns[:count], turns[count:]
    if not able.later_system:
        rest = [replace(t, role="user") if t.role in _INSTRUCTING else t for t in rest]
    if first and not able.system:
        asking = rest[:1] if rest and rest[0].role == "user" else []
        return [replace(_joined(first + asking), role="user"), *rest[len(asking) :]]
    return (first if able.several_systems or not first else [_joined(first)]) + rest


def _neighbours(turns: list[Turn], able: Abilities) -> Iterator[Turn]:
    groups: list[list[Turn]] = []
    for role, alike in groupby(turns, key=lambda turn: turn.role):
        run = list(alike)
        if (
            role == "user"
            and groups
            and groups[-1][0].role == "tool"
            and not able.user_after_result
        ):
            groups[-1] += run
        elif role in ("user", "assistant") and not able.repeated_roles:
            groups.append(run)
        else:
            groups += ([turn] for turn in run)
    return map(_joined, groups)


def _joined(turns: list[Turn]) -> Turn:
    if len(turns) == 1:
        return turns[0]
    return replace(
        turns[0],
        text="\n\n".join(turn.text for turn in turns if turn.text),
        reasoning="\n\n".join(turn.reasoning for turn in turns if turn.reasoning),
        calls=tuple(call for turn in turns for call in turn.calls),
    )
