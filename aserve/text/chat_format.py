"""Turn a conversation into the prompt that a model was trained on, with no part of it lost."""

import json
import logging
import re
import secrets
from collections.abc import Container, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from aserve.core.errors import RequestError, StartupError
from aserve.text.abilities import first_lost, probe_abilities, render_turns
from aserve.text.chat import Chat, Function, Tool
from aserve.text.markup import THINK_TAGS, Markup, Thinking
from aserve.text.recognition import recognize
from aserve.text.rewrites import Abilities, rewrite
from aserve.text.template import ChatTemplate, read_special_tokens, read_template_sources
from aserve.text.thinking import ThinkingControls, find_think_tags
from aserve.text.turns import Turn, read_turns

logger = logging.getLogger(__name__)
_OWN_VARIABLES = ("chat_template", "messages", "tools", "add_generation_prompt")
_PROBED_ROLES = (["user"], ["system", "user"])
_CUT = f"Cut{secrets.token_hex(12)}"  # stands for the text that the model is to go on with

_QUOTED_TAG = f"Tag{secrets.token_hex(12)}"


class ChatFormat:
    def __init__(
        self,
        folder: Path,
        special_tokens: Container[str] = (),
        defaults: dict[str, Any] | None = None,
    ) -> None:
        """`special_tokens` are the tokenizer's texts. `defaults` are variables of the template."""
        if own := [name for name in _OWN_VARIABLES if name in (defaults or ())]:
            raise StartupError(f"default_chat_template_kwargs cannot set {own[0]}.")
        named = read_special_tokens(folder)
        plain, with_tools = read_template_sources(folder)
        self._plain = ChatTemplate(plain, named)
        self._with_tools = self._plain if with_tools == plain else ChatTemplate(with_tools, named)
        self._think_tags = find_think_tags(self._plain, special_tokens)
        self.calls = recognize(self._with_tools, self._think_tags or THINK_TAGS, special_tokens)
        self._abilities = {
            template: probe_abilities(
                template,
                self.calls.writer,
                own_calls=not self.calls.unreadable,
                channels=bool(self.calls.channels),
            )
            for template in {self._plain, self._with_tools}
        }
        self._controls = ThinkingControls(self._plain, self._abilities[self._plain], defaults or {})
        self.fault = self._plain.fault
        if plain or with_tools:
            self._report()

    def render(self, chat: Chat, schema: dict[str, Any] | None = None) -> tuple[str, Markup]:
        """The prompt, and what the reply to it may hold. `schema` is that of a JSON answer."""
        for name in _OWN_VARIABLES:
            if name in chat.chat_template_kwargs:
                raise RequestError(
                    f"chat_template_kwargs cannot set {name}.", "chat_template_kwargs"
                )
        if schema is not None and not chat.forced_functions():
            variables = {"response_schema": schema} | chat.chat_template_kwargs
            chat = chat.model_copy(update={"chat_template_kwargs": variables})
        functions = chat.functions()
        turns = read_turns(chat.messages, self.calls.dialect)
        try:
            if chat.continue_final_message:
                prompt, thinking = self._continued(chat, turns, functions)
            else:
                prompt = self._prompt(chat, turns, functions, chat.add_generation_prompt)
                thinking = self._thinking_after(prompt)
        except RecursionError:
            raise RequestError("A tool or a call is nested too deeply.", "messages") from None
        return prompt, Markup(
            thinking=thinking,
            think_tags=self._think_tags or THINK_TAGS,
            channels=self.calls.channels,
            continued=chat.continue_final_message,
            dialect=self.calls.dialect if functions else None,
            functions={function.name: function.parameters or {} for function in functions},
            forced=bool(chat.forced_functions()),
            parallel=chat.parallel_tool_calls and not isinstance(chat.tool_choice, Tool),
        )

    def _continued(
        self, chat: Chat, turns: list[Turn], functions: list[Function]
    ) -> tuple[str, Thinking]:
        """The text is added after rendering, since templates trim it and take tags out of it."""
        *earlier, last = turns
        if not last.text or last.calls:
            raise RequestError(
                "The last message has no text that can be continued, or has tool calls after it.",
                "messages",
            )
        opening, closing = self._think_tags or THINK_TAGS
        if self._think_tags and last.role == "assistant" and last.text.startswith(opening):
            prompt = self._prompt(chat, earlier, functions, True)
            for tag in (closing, opening):  # the text brings its own
                prompt = prompt.rstrip()[: -len(tag)] if prompt.rstrip().endswith(tag) else prompt
            return prompt + last.text, "never" if closing in last.text else "begun"
        whole = self._prompt(chat, [*earlier, replace(last, text=_CUT)], functions, False)
        prompt, found, _ = whole.rpartition(_CUT)
        if not found:
            raise RequestError("The model's chat template drops the last message.", "messages")
        return prompt + last.text, "never"

    def _thinking_after(self, prompt: str) -> Thinking:
        if self.calls.channels:
            return "maybe"
        ending = prompt[-64:].rstrip()
        if not self._think_tags or ending.endswith(self._think_tags[1]):
            return "never"
        return "begun" if ending.endswith(self._think_tags[0]) else "maybe"

    def _prompt(
        self, chat: Chat, turns: list[Turn], functions: list[Function], generation_prompt: bool
    ) -> str:
        template = self._with_tools if functions else self._plain
        tools = [_describe(function) for function in functions]
        turns = list(map(self._with_quoted_tags_hidden, turns))
        faults: list[RequestError] = []
        for able in _ever_plainer(self._abilities[template], bool(tools)):
            variables = {
                "tools": tools if tools and able.tools else None,
                "documents": chat.documents if chat.documents and able.documents else None,
                "add_generation_prompt": generation_prompt,
                **self._controls.variables(chat),
            }
            taught = _instructed(turns, self._lessons(tools, chat.documents, able))
            try:
                prompt = _render_whole(
                    template, rewrite(taught, able, self.calls.writer), able, variables
                )
            except RequestError as fault:
                faults.append(fault)
                continue
            if faults:
                logger.info("A chat was rewritten in a plainer form: %.300r.", str(faults[0]))
            return prompt.replace(_QUOTED_TAG, (self._think_tags or THINK_TAGS)[1])
        raise faults[0]

    def _with_quoted_tags_hidden(self, turn: Turn) -> Turn:
        """Templates take all before a closing tag for reasoning, and drop it. That is right only
        if the text opens with reasoning, or the tag begins or ends a line."""
        opening, closing = self._think_tags or THINK_TAGS
        if turn.role != "assistant" or closing not in turn.text or turn.text.startswith(opening):
            return turn
        return replace(
            turn, text=re.sub(f"(?<=.){re.escape(closing)}(?=.)", _QUOTED_TAG, turn.text)
        )

    def _lessons(
        self, tools: list[dict[str, Any]], documents: list[dict[str, Any]], able: Abilities
    ) -> Iterator[str]:
        """What the system message has to say because the template would not."""
        if tools and not (able.tools and self.calls.native):
            listing = _lines([tool["function"] for tool in tools])
            listing = " functions." if able.tools else f" these functions:\n{listing}"
            example = self.calls.writer.write("FUNCTION_NAME", '{"PARAMETER": "VALUE"}')
            yield f"You can call{listing}\nTo call one, write:\n{example}"
        if documents and not able.documents:
            yield f"You can use these documents:\n{_lines(documents)}"

    def _report(self) -> None:
        if self.calls.unreadable:
            logger.warning(
                "The tool call format of this model's chat template is not understood: %.200r. "
                "The model will be taught Hermes's format in its prompt, and calls that it writes "
                "in its own come back as text.",
                self.calls.unreadable,
            )
        taught = "" if self.calls.native else ", taught in the prompt"
        logger.info("Tool call format: %s%s.", self.calls.dialect.name, taught)


def _ever_plainer(able: Abilities, has_tools: bool) -> Iterator[Abilities]:
    """For conversations unlike those that the template was probed with."""
    yield able
    if (
        has_tools and able.tools
    ):  # templates that walk a schema fail on one that they did not expect
        yield replace(able, tools=False)
    yield Abilities(content_parts=able.content_parts, system=able.system)


def _render_whole(
    template: ChatTemplate, turns: list[Turn], able: Abilities, variables: dict[str, Any]
) -> str:
    prompt = render_turns(template, turns, able, variables)
    usual = len(turns) <= 2 and [turn.role for turn in turns] in _PROBED_ROLES
    if not usual and (lost := first_lost(template, turns, able, variables)):
        raise RequestError(
            f"The model's chat template drops or misplaces the {lost.role} message "
            f"{lost.text[:80]!r}.",
            "messages",
        )
    return prompt


def _instructed(turns: list[Turn], lessons: Iterator[str]) -> list[Turn]:
    if not (text := "\n\n".join(lessons)):
        return turns
    if turns and turns[0].role in ("system", "developer"):
        return [replace(turns[0], text=f"{turns[0].text}\n\n{text}"), *turns[1:]]
    return [Turn("system", text), *turns]


def _lines(objects: list[dict[str, Any]]) -> str:
    return "\n".join(json.dumps(each, ensure_ascii=False) for each in objects)


def _describe(function: Function) -> dict[str, Any]:
    return {
        "type": "function",
        "function": {
            "name": function.name,
            "description": function.description or "",
            "parameters": function.parameters or {"type": "object", "properties": {}},
        },
    }
