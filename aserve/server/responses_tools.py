"""The tools of OpenAI's Responses API, as the flat list that a chat template knows."""

import logging
from collections.abc import Iterable
from typing import Any

from aserve.core.convert import InputModel, ListOf
from aserve.core.errors import RequestError

logger = logging.getLogger(__name__)
_HOSTED = (
    "web_search", "file_search", "code_interpreter", "image_generation", "mcp", "tool_search",
)  # fmt: skip


class ResponsesTool(InputModel, extra="allow"):
    """A tool of any type, or a `tool_choice` that names some. It is echoed with all its keys."""

    type: str
    name: str | None = None
    namespace: str | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: dict[str, Any] | None = None
    mode: str | None = None
    tools: "ListOf[ResponsesTool] | None" = None


class ToolSet:
    def __init__(self, tools: Iterable[ResponsesTool]) -> None:
        self.for_chat: list[dict[str, Any]] = []
        # By the name that the model sees: each tool, and its namespace.
        self.origins: dict[str, tuple[ResponsesTool, str | None]] = {}
        self._hosted: list[str] = []
        for tool in tools:
            if tool.type.startswith(_HOSTED):
                self._hosted.append(tool.type[:80])
            elif tool.type == "namespace":
                for index, member in enumerate(tool.tools or []):
                    self._add(member, tool.name, None if index else tool.description)
            else:
                self._add(tool, None, None)

    def choice_for_chat(self, choice: str | ResponsesTool) -> str | dict[str, Any]:
        """Refuses a choice that only a hosted tool could meet."""
        if isinstance(choice, str):
            if choice == "required" and self._hosted and not self.for_chat:
                raise _unsupported(self._hosted[0], "tool_choice")
            chosen: str | dict[str, Any] = choice
        elif choice.type == "allowed_tools":
            tools = [each for tool in choice.tools or [] for each in self._references(tool)]
            if not tools and choice.mode == "required" and choice.tools:
                raise _unsupported(choice.tools[0].type, "tool_choice")
            if not tools and choice.mode == "required":
                raise RequestError(
                    "tool_choice requires a call, and allows no tool.", "tool_choice"
                )
            allowed = {"mode": choice.mode or "auto", "tools": tools}
            chosen = {"type": choice.type, choice.type: allowed} if tools else "none"
        elif choice.type in ("function", "custom"):
            (chosen,) = self._references(choice)
        else:
            raise _unsupported(choice.type, "tool_choice")
        if self._hosted:
            logger.info("Hosted tools are not supported, and are left out: %.200r.", self._hosted)
        return chosen

    def _add(self, tool: ResponsesTool, namespace: str | None, preface: str | None) -> None:
        if tool.type not in ("function", "custom"):
            raise _unsupported(tool.type, "tools")
        name = flat_name(tool.name, namespace)
        earlier, its_namespace = self.origins.setdefault(name, (tool, namespace))
        if (earlier.type, its_namespace) != (tool.type, namespace):
            raise RequestError(f"Two different tools would both be called {name[:200]}.", "tools")
        definition = {
            "name": name,
            "description": "\n".join(filter(None, [preface, tool.description])),
            "parameters": tool.parameters,
            "strict": tool.strict,
            "format": tool.format,
        }
        self.for_chat.append({"type": tool.type, tool.type: definition})

    def _references(self, named: ResponsesTool) -> list[dict[str, Any]]:
        """The tools that an entry of `tool_choice` names, as a chat names them."""
        if named.type == "namespace":
            members = self.origins.items()
            found = [(name, tool.type) for name, (tool, space) in members if space == named.name]
        elif named.type in ("function", "custom"):
            found = [(flat_name(named.name, named.namespace), named.type)]
        else:
            found = []
        return [{"type": kind, kind: {"name": name}} for name, kind in found]


def flat_name(name: str | None, namespace: str | None) -> str:
    return f"{namespace.rstrip('_')}__{name or ''}" if namespace else name or ""


def _unsupported(kind: str, param: str) -> RequestError:
    return RequestError(f"Tools of type {kind[:80]!r} are not supported.", param)
