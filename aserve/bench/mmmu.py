"""MMMU (Yue et al., 2024): college exam questions about images, asked with no examples."""

import base64
import re
import string
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from aserve.bench.load import grade_all
from aserve.bench.target import Request, Target

MAX_TOKENS = 4096
_CHOOSE = "End your reply with a line like `Answer: X`, where X is the letter of the right option."
_STATE = "End your reply with a line like `Answer: X`, where X is a number, a word or a phrase."
_MENTION = re.compile(r"<image (\d+)>")
_STATED = re.compile(r"answer(?:\s+is\b[\s:*]*|[\s*]*:[\s*]*)(.+)|\\boxed\{(.+)\}", re.IGNORECASE)
_LETTER = re.compile(r"(?:\\boxed|\\text|[Oo]ption|\W)*([A-Z])(?![\w']| [a-z])")
_NUMBER = re.compile(r"-?(?:\d+(?:,\d{3})*(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d+)?")


class Problem(Struct):
    id: str
    question: str
    options: list[str]  # none for an open question
    answers: list[str]  # any of them is right
    images: dict[int, bytes]  # by the number that the text calls each

    @property
    def letters(self) -> list[str]:
        return [*string.ascii_uppercase[: len(self.options)]]


class Answer(Struct):
    id: str
    expected: list[str]
    given: str | None
    right: bool
    text: str


class Score(Struct):
    """In percent."""

    score: float
    unanswered: float  # replies in which no answer was found. They count as wrong


def build_message(problem: Problem) -> dict[str, Any]:
    """Each image stands where it is first mentioned, or at the start if it never is."""
    options = [f"{a}. {b}" for a, b in zip(problem.letters, problem.options, strict=True)]
    text = "\n".join([problem.question, *options, _CHOOSE if options else _STATE])
    pieces, unplaced = _MENTION.split(text), dict(problem.images)
    mentioned = {*map(int, pieces[1::2])}
    parts = [_image_part(unplaced.pop(n)) for n in [*unplaced] if n not in mentioned]
    written = pieces[0]
    for number, following in zip(pieces[1::2], pieces[2::2], strict=True):
        written += f"[image {number}]"
        if image := unplaced.pop(int(number), None):
            parts += [{"type": "text", "text": written}, _image_part(image)]
            written = ""
        written += following
    return {"role": "user", "content": [*parts, {"type": "text", "text": written}]}


def grade(problem: Problem, text: str) -> Answer:
    """By the last answer that the reply states, or by all of a reply that is one line."""
    reply = text.rpartition("</think>")[2].strip()
    stated = [found[1] or found[2] for found in _STATED.finditer(reply)]
    given = stated[-1].strip() if stated else reply if reply and "\n" not in reply else None
    if given is not None and problem.options:
        given = _choice(problem, given)
    right = given is not None and any(_matches(given, each) for each in problem.answers)
    return Answer(problem.id, problem.answers, given, right, text)


def score(answers: Sequence[Answer]) -> Score:
    counts = sum(each.right for each in answers), sum(each.given is None for each in answers)
    return Score(*(100 * count / len(answers) for count in counts))


async def ask(
    target: Target, problems: Sequence[Problem], streams: int, max_tokens: int
) -> list[Answer]:
    sampling = {"max_tokens": max_tokens, "temperature": 0.0}
    requests = [Request(None, [build_message(each)], sampling, each.id) for each in problems]
    return await grade_all(
        "MMMU",
        target,
        requests,
        streams,
        lambda index, text: grade(problems[index], text),
        lambda answers: score(answers).score,
    )


def _image_part(data: bytes) -> dict[str, Any]:
    kind = "jpeg" if data.startswith(b"\xff\xd8") else "png"
    url = f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def _choice(problem: Problem, given: str) -> str | None:
    """A letter, or an option's own words."""
    if (found := _LETTER.match(given)) and found[1] in problem.letters:
        return found[1]
    options = zip(problem.letters, problem.options, strict=True)
    return next((letter for letter, text in options if _plain(text) == _plain(given)), None)


def _matches(given: str, expected: str) -> bool:
    """As in MMMU's own scoring, numbers are compared to two decimal places."""
    if not _NUMBER.fullmatch(expected := expected.strip()):
        return _plain(given) == _plain(expected)
    found = _NUMBER.findall(given.replace("$", ""))[:1]
    return any(_rounded(number) == _rounded(expected) for number in found)


def _rounded(number: str) -> float:
    return round(float(number.replace(",", "")), 2)


def _plain(text: str) -> str:
    return " ".join(text.lower().split()).strip(" .*`$\"'")
