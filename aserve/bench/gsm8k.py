"""GSM8K (Cobbe et al., 2021): five worked examples, a question, and a greedy answer."""

import math
import re
from collections.abc import Sequence

from msgspec import Struct

from aserve.bench.load import grade_all
from aserve.bench.target import Request, Target

SHOTS = 5
SAMPLING = {"max_tokens": 256, "temperature": 0.0, "stop": ["Question:"]}
_NUMBER = r"-?\$?(?:\d[\d,]*(?:\.\d+)?|(?<![\w.])\.\d+)"
_MARKED = re.compile(rf"#### *(\$?{_NUMBER})", re.ASCII)
_ANY = re.compile(_NUMBER, re.ASCII)
_ONE_SIDED_5_PERCENT = 1.645


class Problem(Struct):
    question: str
    answer: str  # the working, then `#### ` and a number

    def __post_init__(self) -> None:
        if not self.question.strip():
            raise ValueError("the question is empty")
        if marked_number(self.answer) is None:
            raise ValueError("the answer must end in `#### ` and a number")


class Answer(Struct):
    expected: str | None
    strict: str | None
    flexible: str | None
    text: str


class Score(Struct):
    """In percent."""

    strict: float
    flexible: float
    score: float


def marked_number(text: str) -> str | None:
    return _digits(found[1]) if (found := _MARKED.search(text)) else None


def last_number(text: str) -> str | None:
    return _digits(found[-1]) if (found := _ANY.findall(text)) else None


def build_prompt(shots: Sequence[Problem], problem: Problem) -> str:
    worked = "".join(f"Question: {shot.question}\nAnswer: {shot.answer}\n\n" for shot in shots)
    return f"{worked}Question: {problem.question}\nAnswer:"


def grade(problem: Problem, text: str) -> Answer:
    return Answer(marked_number(problem.answer), marked_number(text), last_number(text), text)


def score(answers: Sequence[Answer]) -> Score:
    strict = 100 * sum(each.strict == each.expected for each in answers) / len(answers)
    flexible = 100 * sum(each.flexible == each.expected for each in answers) / len(answers)
    return Score(strict, flexible, (strict + flexible) / 2)


def pass_mark(reference: float, questions: int) -> float:
    """Both scores are samples, and no sample of right and wrong deviates by more than 50."""
    return reference - _ONE_SIDED_5_PERCENT * math.sqrt(2 * 50**2 / questions)


async def ask(
    target: Target, shots: Sequence[Problem], problems: dict[str, Problem], streams: int
) -> list[Answer]:
    """`problems` are keyed by where each was read."""
    requests = [
        Request(build_prompt(shots, problem), None, SAMPLING, origin)
        for origin, problem in problems.items()
    ]
    ordered = [*problems.values()]
    return await grade_all(
        "GSM8K",
        target,
        requests,
        streams,
        lambda index, text: grade(ordered[index], text),
        lambda answers: score(answers).score,
    )


def _digits(number: str) -> str:
    return number.replace(",", "").replace("$", "")
