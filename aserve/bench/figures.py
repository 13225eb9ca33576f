"""The figures of one workload under one load."""

import statistics
from collections.abc import Iterable, Sequence
from itertools import pairwise

from msgspec import Struct

from aserve.bench.target import Outcome, Request

_BUSY_CLIENT = 0.9
_NOTABLY_CACHED = 0.02


class Spread(Struct):
    mean: float
    min: float
    p50: float
    p90: float
    p95: float
    p99: float
    max: float


class Point(Struct, kw_only=True):
    """Only the requests that succeeded add to a count of tokens, a rate or a spread."""

    workload: str
    concurrency: int | None
    rate: float | None
    requests: int
    failed: int
    seconds: float
    prompt_tokens: int | None
    cached_tokens: int
    output_tokens: int
    requests_per_s: float
    prompt_tokens_per_s: float | None
    output_tokens_per_s: float
    first_token_ms: Spread | None
    token_gap_ms: Spread | None
    time_per_token_ms: Spread | None
    latency_ms: Spread | None
    client_cpu_share: float
    warnings: list[str]
    errors: list[str]
    drafted_tokens: int = 0  # on the whole server, for other clients' requests too
    accepted_tokens: int = 0


def describe_load(concurrency: int | None, rate: float | None) -> str:
    return f"{rate:g}/s" if rate else f"{concurrency} stream{'s' * (concurrency != 1)}"


def spread(seconds: Iterable[float]) -> Spread | None:
    """In milliseconds. A percentile is always a value that was measured."""
    if not (values := sorted(1e3 * each for each in seconds)):
        return None
    percentiles = (values[len(values) * percent // 100] for percent in (50, 90, 95, 99))
    figures = (statistics.fmean(values), values[0], *percentiles, values[-1])
    return Spread(*(round(figure, 3) for figure in figures))


def summarize(
    workload: str,
    concurrency: int | None,
    rate: float | None,
    requests: Sequence[Request],
    outcomes: Sequence[Outcome],
    cpu_seconds: float,
) -> Point:
    good = [each for each in outcomes if not each.error]
    seconds = max(each.ended for each in outcomes) - min(each.began for each in outcomes)
    output = sum(each.output_tokens for each in good)
    counted = all(each.prompt_tokens is not None for each in good)
    prompt = sum(each.prompt_tokens or 0 for each in good)
    point = Point(
        workload=workload,
        concurrency=concurrency,
        rate=rate,
        requests=len(outcomes),
        failed=len(outcomes) - len(good),
        seconds=round(seconds, 4),
        prompt_tokens=prompt if counted else None,
        cached_tokens=sum(each.cached_tokens for each in good),
        output_tokens=output,
        requests_per_s=round(len(good) / seconds, 4),
        prompt_tokens_per_s=round(prompt / seconds, 2) if counted else None,
        output_tokens_per_s=round(output / seconds, 2),
        first_token_ms=spread(each.arrivals[0] - each.began for each in good),
        token_gap_ms=spread(b - a for each in good for a, b in pairwise(each.arrivals)),
        time_per_token_ms=spread(
            (each.arrivals[-1] - each.arrivals[0]) / (each.output_tokens - 1)
            for each in good
            if each.output_tokens > 1
        ),
        latency_ms=spread(each.ended - each.began for each in good),
        client_cpu_share=round(cpu_seconds / seconds, 3),
        warnings=[],
        errors=[*dict.fromkeys(each.error for each in outcomes if each.error)],
    )
    short = sum(
        not outcome.error and outcome.output_tokens < request.sampling["max_tokens"]
        for request, outcome in zip(requests, outcomes, strict=True)
    )
    point.warnings = _warnings(point, short)
    return point


def _warnings(point: Point, short: int) -> list[str]:
    """Whatever makes the figures mean less than they seem to."""
    warnings = []
    if point.prompt_tokens is None:
        warnings.append("The server reported no usage, so each event with text counts as a token.")
    elif short:
        warnings.append(f"{short} of {point.requests} replies were shorter than asked.")
    if point.prompt_tokens and point.cached_tokens > _NOTABLY_CACHED * point.prompt_tokens:
        share = point.cached_tokens / point.prompt_tokens
        warnings.append(f"The prefix cache supplied {share:.0%} of the prompt tokens.")
    if point.client_cpu_share > _BUSY_CLIENT and point.output_tokens:
        share = point.client_cpu_share
        warnings.append(f"This process used {share:.0%} of a core, and may have been the limit.")
    if point.concurrency and point.requests < point.concurrency:
        warnings.append(f"There were only {point.requests} requests for the streams to share.")
    return warnings
