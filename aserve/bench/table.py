"""A benchmark's figures for the terminal."""

from collections.abc import Sequence

from aserve.bench.figures import Point, Spread, describe_load

_HEADINGS = (
    ("", "", "", "Output", "Prompt", "First token ms", "Token gap ms", "Latency s"),
    ("Workload", "Load", "Req/s", "tokens/s", "tokens/s", *["p50 / p90 / p99"] * 3),
)
_LEFT_ALIGNED = 2
_ERRORS_SHOWN = 3


def format_table(points: Sequence[Point]) -> str:
    rows = [*_HEADINGS, *map(_row, points)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if column < _LEFT_ALIGNED else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        for row in rows
    )


def format_remarks(point: Point) -> list[str]:
    remarks = [*point.warnings]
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
