"""An asyncio LLM serving runtime."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from aserve.core.errors import EngineError, StartupError
    from aserve.llm.llm import LLM
    from aserve.llm.results import Completion, Token, ToolCall, Usage
    from aserve.llm.stream import Stream
    from aserve.workers.pool import Workers

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "Completion",
    "EngineError",
    "StartupError",
    "Stream",
    "Token",
    "ToolCall",
    "Usage",
    "Workers",
]

# Each name is imported on first use: ranks import this package too, and need no frontend.
_MODULES = {
    "LLM": "llm.llm",
    "Stream": "llm.stream",
    "Workers": "workers.pool",
    **dict.fromkeys(("EngineError", "StartupError"), "core.errors"),
    **dict.fromkeys(("Completion", "Token", "ToolCall", "Usage"), "llm.results"),
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'aserve' has no attribute {name!r}")
    return getattr(import_module(f"aserve.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
