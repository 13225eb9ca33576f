"""Score a model or a server on GSM8K or MMMU, and compare the score with a reference."""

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
from aserve.core.errors import StartupError

USAGE = "{gsm8k,mmmu} TARGET"
EXAMPLES = """
aserve eval gsm8k HuggingFaceTB/SmolLM2-135M-Instruct --limit 20
aserve eval gsm8k http://127.0.0.1:8000 --reference 74.2 --json answers.json
aserve eval mmmu HuggingFaceTB/SmolVLM-256M-Instruct --limit 30
"""
BELOW_REFERENCE = 3  # the exit status; 1 and 2 mean that there is no score


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("task", choices=["gsm8k", "mmmu"], help="Grade-school arithmetic, or exams with images.")
    add(
        "--data",
        type=Path,
        metavar="PATH",
        help="The questions or their folder: JSON lines, or Parquet for mmmu. Default: fetched.",
    )
    add(
        "--shots",
        type=Path,
        metavar="FILE",
        help="Examples. Default: shots.jsonl or train.jsonl beside the questions, or a download.",
    )
    add("--limit", type=count, metavar="N", help="Ask only the first N questions.")
    add("--max-tokens", type=count, metavar="N", help="Of a reply, for mmmu. Default: 4096.")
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

    from aserve.bench import gsm8k, gsm8k_files, mmmu, mmmu_files

    check_writable(arguments.json, arguments.data, arguments.shots)
    task: Any = mmmu if arguments.task == "mmmu" else gsm8k
    streams = arguments.concurrency
    questions: tuple[Any, ...]
    if task is mmmu:
        if arguments.shots:
            raise StartupError("--shots is for gsm8k. MMMU is asked with no examples.")
        problems = mmmu_files.read_problems(arguments.data, arguments.limit)
        questions = problems, streams, arguments.max_tokens or mmmu.MAX_TOKENS
    elif arguments.max_tokens:
        raise StartupError("--max-tokens is for mmmu. GSM8K's replies have up to 256 tokens.")
    else:
        questions = (
            *gsm8k_files.read_task(arguments.data, arguments.shots, arguments.limit),
            streams,
        )
    opening = open_target(arguments)
    report: dict[str, Any] = {"task": arguments.task}

    async def ask() -> Any:
        async with opening as target:
            report.update(target.description)
            return await task.ask(target, *questions)

    answers = uvloop.run(ask())
    score = task.score(answers)
    report |= {"questions": len(answers)} | (figures := msgspec.structs.asdict(score))
    others = ", ".join(f"{name} {value:.1f}" for name, value in figures.items() if name != "score")
    text = f"{arguments.task.upper()}, {len(answers)} questions: {score.score:.1f}% ({others})"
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
