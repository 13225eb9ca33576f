"""A benchmark's figures for the terminal."""

from collections.abc import Sequence

from rich.console import Console
from rich.table import Column, Table

from aserve.bench.figures import Point, Spread, describe_load

_LABELS = "Workload", "Load"
_FIGURES = (
    "Req/s",
    "Output\ntokens/s",
    "Prompt\ntokens/s",
    *(f"{name}\np50 / p90 / p99" for name in ("First token ms", "Token gap ms", "Latency s")),
)
_WIDTH = 1000  # no column is ever wrapped or cut
_ERRORS_SHOWN = 3


def format_table(points: Sequence[Point]) -> str:
    figures = (Column(heading, justify="right") for heading in _FIGURES)
    table = Table(*_LABELS, *figures, box=None, pad_edge=False)
    for point in points:
        table.add_row(*_row(point))
    # A workload's name is the user's own text, so nothing in it is markup.
    console = Console(width=_WIDTH, color_system=None, markup=False, emoji=False)
    with console.capture() as capture:
        console.print(table)
    return capture.get().rstrip("\n")


def format_remarks(point: Point) -> list[str]:
    remarks = [*point.warnings]
    if drafted := point.drafted_tokens:
        accepted = point.accepted_tokens
        remarks.append(
            f"{accepted:,} of {drafted:,} draft tokens were accepted ({accepted / drafted:.0%})."
        )
    if point.failed:
        errors = "".join(f"\n  {error}" for error in point.errors[:_ERRORS_SHOWN])
        remarks.append(f"{point.failed} of {point.requests} requests failed.{errors}")
    load = describe_load(point.concurrency, point.rate)
    return [f"{point.workload}, {load}: {remark}" for remark in remarks]


def _row(point: Point) -> tuple[str, ...]:
    return (
        point.workload,
        describe_load(point.concurrency, point.rate),
        _number(point.requests_per_s),
        _number(point.output_tokens_per_s),
        _number(point.prompt_tokens_per_s),
        _percentiles(point.first_token_ms),
        _percentiles(point.token_gap_ms),
        _percentiles(point.latency_ms, 1e-3),
    )


def _percentiles(spread: Spread | None, scale: float = 1.0) -> str:
    if spread is None:
        return "-"
    return " / ".join(_number(scale * each) for each in (spread.p50, spread.p90, spread.p99))


def _number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.{(value < 99.95) + (value < 9.995) + (value < 0.1)}f}"
