"""Score a model or a server on GSM8K, and compare the score with a reference."""

import argparse
import sys
from pathlib import Path
from typing import Any

import msgspec

from aserve.cli.bench import (
    add_target_arguments,
    bounded,
    check_writable,
    count,
    open_target,
    write_results,
)

USAGE = "gsm8k TARGET"
EXAMPLES = """
aserve eval gsm8k HuggingFaceTB/SmolLM2-135M-Instruct --limit 20
aserve eval gsm8k http://127.0.0.1:8000 --reference 74.2 --json answers.json
"""
BELOW_REFERENCE = 3  # the exit status; 1 and 2 mean that there is no score


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("task", choices=["gsm8k"], help="The task: 5-shot grade-school arithmetic.")
    add(
        "--data",
        type=Path,
        metavar="PATH",
        help="The questions as JSON lines, or a folder with test.jsonl. Default: a download.",
    )
    add(
        "--shots",
        type=Path,
        metavar="FILE",
        help="Examples. Default: shots.jsonl or train.jsonl beside the questions, or a download.",
    )
    add("--limit", type=count, metavar="N", help="Ask only the first N questions.")
    add("--concurrency", type=count, default=64, metavar="N", help="Open at once. Default: 64.")
    add(
        "--reference",
        type=_percentage,
        metavar="PERCENT",
        help=f"Exit with status {BELOW_REFERENCE} if the score is significantly below this.",
    )
    add("--json", type=Path, metavar="FILE", help="Write every answer. `-` is standard output.")
    add_target_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    import uvloop

    from aserve.bench import gsm8k
    from aserve.bench.gsm8k_files import read_task

    check_writable(arguments.json, arguments.data, arguments.shots)
    shots, problems = read_task(arguments.data, arguments.shots, arguments.limit)
    opening = open_target(arguments)
    report: dict[str, Any] = {"task": arguments.task, "questions": len(problems)}

    async def ask() -> list[gsm8k.Answer]:
        async with opening as target:
            report.update(target.description)
            return await gsm8k.ask(target, shots, problems, arguments.concurrency)

    answers = uvloop.run(ask())
    score = gsm8k.score(answers)
    report |= msgspec.structs.asdict(score)
    text = (
        f"GSM8K, {len(answers)} questions: {score.score:.1f}% "
        f"(strict {score.strict:.1f}, flexible {score.flexible:.1f})"
    )
    passed = True
    if (reference := arguments.reference) is not None:
        mark = gsm8k.pass_mark(reference, len(answers))
        passed = score.score >= mark
        report |= {"reference": reference, "pass_mark": mark, "passed": passed}
        verdict = "Passed" if passed else "FAILED"
        text += f"\n{verdict}: the reference of {reference:g}% puts the pass mark at {mark:.1f}%."
        if mark <= 0:
            text += " No score can fail that. Ask more questions."
    write_results(text, report | {"answers": answers}, arguments.json)
    if not passed:
        sys.exit(BELOW_REFERENCE)


def _percentage(text: str) -> float:
    value = bounded(float, 0, 100)(text.removesuffix("%"))
    # Other tools print shares. Read as a percentage, one would let every model pass.
    if 0 < value <= 1 and not text.endswith("%"):
        raise argparse.ArgumentTypeError(
            f"write {100 * value:g}% or {value:g}%, whichever is meant"
        )
    return value
