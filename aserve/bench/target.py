"""What is measured: something that answers a request, and notes when its tokens came."""

from dataclasses import dataclass, field
from typing import Any, Protocol

Messages = list[dict[str, Any]]


@dataclass(frozen=True, slots=True)
class Request:
    prompt: str | list[int] | None = None
    messages: Messages | None = None  # in place of a prompt
    sampling: dict[str, Any] = field(default_factory=dict)  # in OpenAI's names
    origin: str = "A request"  # how an error names it


@dataclass(slots=True)
class Outcome:
    """Times are those of `time.perf_counter`."""

    began: float
    ended: float = 0.0
    arrivals: list[float] = field(default_factory=list)  # tokens that come together share one
    text: str = ""
    prompt_tokens: int | None = None  # None if the server did not say
    output_tokens: int = 0
    cached_tokens: int = 0
    error: str | None = None
    refused: bool = False  # the fault was found in the request


class Target(Protocol):
    description: dict[str, Any]  # for the JSON report

    async def send(self, request: Request, outcome: Outcome) -> None:
        """Fill in `outcome`. A failure is recorded there, and not raised."""

    async def count_drafts(self) -> tuple[int, int]:
        """The draft tokens verified so far, and those accepted. Zeros if it does not say."""
