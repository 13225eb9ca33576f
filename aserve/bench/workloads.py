"""The requests that a benchmark sends: made up to given lengths, or read from a data set."""

import itertools
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from aserve.bench.json_lines import read_json_lines
from aserve.bench.target import Messages, Request
from aserve.core.errors import StartupError

Form = Literal["ids", "text", "chat"]
FIRST_ID = 100  # special tokens tend to lie below it
_WARM_UP_TOKENS = 16
# Common enough to be one token each in nearly every vocabulary.
_WORDS = (  # noqa: SIM905
    "air back book call car case city day door end eye face fact form game group hand head home "
    "house job kind land law life light line list man money month name night number order part "
    "place plan point power road room school side state story team time town tree water way week "
    "word work world year"
).split()


@dataclass(frozen=True)
class Style:
    """What the requests of a run have in common."""

    form: Form = "ids"
    temperature: float = 1.0
    ignore_eos: bool = True
    id_limit: int = 30_000

    def request(self, prompt: str | list[int] | Messages, output: int, origin: str) -> Request:
        sampling = {"max_tokens": output, "temperature": self.temperature, "top_p": 1.0}
        if self.ignore_eos:
            sampling["ignore_eos"] = True
        given: Any = prompt
        if isinstance(prompt, str) and self.form == "chat":
            given = [{"role": "user", "content": prompt}]
        if isinstance(given[0], dict):
            return Request(None, given, sampling, origin)
        return Request(given, None, sampling, origin)

    def tokens(self, count: int) -> list[Any]:
        """Never seeded, or a second run against one server would measure its prefix cache."""
        choices: Sequence[Any] = range(FIRST_ID, self.id_limit) if self.form == "ids" else _WORDS
        return random.choices(choices, k=count)

    def of_tokens(self, tokens: list[Any], output: int) -> Request:
        prompt = tokens if self.form == "ids" else " ".join(tokens)
        return self.request(prompt, output, f"A prompt of {len(tokens)} tokens")

    def made_up(self, length: int, output: int) -> Request:
        return self.of_tokens(self.tokens(length), output)


@dataclass(frozen=True)
class Synthetic:
    """Lengths in tokens, drawn from normal distributions."""

    name: str
    input_len: int
    output_len: int
    input_std: float = 0
    output_std: float = 0
    concurrency: int = 1
    count: int | None = None

    def requests(self, style: Style, count: int, seed: int) -> list[Request]:
        rng = random.Random(seed)

        def draw(mean: int, deviation: float) -> int:
            # Cut at both ends, so that the mean stays the one that was asked for.
            return min(max(round(rng.gauss(mean, deviation)), 1), 2 * mean - 1)

        return [
            style.made_up(
                draw(self.input_len, self.input_std), draw(self.output_len, self.output_std)
            )
            for _ in range(count)
        ]

    def warm_up(self, style: Style, count: int) -> list[Request]:
        output = min(self.output_len, _WARM_UP_TOKENS)
        return [style.made_up(self.input_len, output) for _ in range(count)]


@dataclass(frozen=True)
class Agents(Synthetic):
    """Conversations under one system prompt. `input_len` is the length of a first turn's prompt."""

    added: int = 300  # tokens that each turn brings, as a tool's result would
    turns: int = 6

    def requests(self, style: Style, count: int, seed: int) -> list[Request]:
        system, requests = style.tokens(self.input_len - self.added), []
        for index in range(count):
            turn, agent = divmod(index, self.concurrency)
            if turn % self.turns == agent == 0:
                histories = [system] * self.concurrency
            prompt = histories[agent] + style.tokens(self.added)
            requests.append(style.of_tokens(prompt, self.output_len))
            # Prompts are made before the clock starts, so they cannot hold the real replies.
            histories[agent] = prompt + style.tokens(self.output_len)
        return requests


NAMED = {
    workload.name: workload
    for workload in (
        Synthetic("single", 128, 256, concurrency=1, count=4),
        Synthetic("chat", 1024, 256, concurrency=64, count=192),
        Synthetic("flood", 128, 128, concurrency=256, count=1024),
        Synthetic("long", 8000, 16, concurrency=4, count=16),
        Agents("agents", 3300, 60, concurrency=32, count=192),
        Synthetic("cpu-single", 64, 64, concurrency=1, count=3),
        Synthetic("cpu-batch", 128, 64, concurrency=16, count=32),
        Synthetic("cpu-wide", 128, 64, concurrency=32, count=64),
    )
}


class _Line(Struct):
    input_ids: list[Annotated[int, Meta(ge=0)]] | None = None
    prompt: str | None = None
    messages: Messages | None = None
    output_tokens: Annotated[int, Meta(ge=1, le=1 << 24)] | None = None


class DataSet:
    concurrency = 1

    def __init__(self, path: Path, output_len: int | None = None) -> None:
        """`output_len` replaces the lengths that the lines give."""
        self.name = path.name
        self._lines: list[tuple[str | list[int] | Messages, int, str]] = []
        for origin, line in read_json_lines(path, _Line):
            if not (prompt := line.input_ids or line.prompt or line.messages):
                raise StartupError(f"{origin}: `prompt`, `input_ids` or `messages` is needed.")
            if not (output := output_len or line.output_tokens):
                raise StartupError(
                    f"{origin}: `output_tokens` is missing. Add it, or set --output-len."
                )
            self._lines.append((prompt, output, origin))
        self.count = len(self._lines)

    def requests(self, style: Style, count: int, seed: int) -> list[Request]:
        lines = itertools.islice(itertools.cycle(self._lines), count)
        return [style.request(*line) for line in lines]

    def warm_up(self, style: Style, count: int) -> list[Request]:
        """Not the data set's own prompts, which the prefix cache would then hold."""
        style = replace(style, form=self.form(style.form))
        return [style.made_up(_WARM_UP_TOKENS, _WARM_UP_TOKENS) for _ in range(count)]

    def form(self, asked: Form) -> Form:
        """One that the target has to accept, for this data set to run."""
        first = self._lines[0][0]
        if isinstance(first, str):
            return "chat" if asked == "chat" else "text"
        return "chat" if isinstance(first[0], dict) else "ids"


Workload = Synthetic | DataSet
