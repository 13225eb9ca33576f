"""Send requests at a fixed concurrency, or at a rate."""

import asyncio
import random
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from aserve.bench.progress import ProgressLine
from aserve.bench.target import Outcome, Request, Target
from aserve.core.errors import EngineError

T = TypeVar("T")
OnEnd = Callable[[int, Outcome], None]  # called with a request's index


async def at_concurrency(
    target: Target, requests: Sequence[Request], streams: int, on_end: OnEnd
) -> list[Outcome]:
    """Each stream sends its next request when its last has ended."""
    outcomes = [Outcome(0.0) for _ in requests]
    unsent = iter(range(len(requests)))

    async def stream() -> None:
        for index in unsent:
            outcomes[index].began = time.perf_counter()
            await _send(target, requests[index], outcomes[index])
            on_end(index, outcomes[index])

    async with asyncio.TaskGroup() as group:
        for _ in range(min(streams, len(requests))):
            group.create_task(stream())
    return outcomes


async def grade_all(
    task: str,
    target: Target,
    requests: Sequence[Request],
    streams: int,
    grade: Callable[[int, str], T],  # from a request's index and its reply
    score: Callable[[list[T]], float],
) -> list[T]:
    """A failed request leaves no score to give, and so is an `EngineError`."""
    answers, progress = dict[int, T](), ProgressLine(task, len(requests))

    def on_end(index: int, outcome: Outcome) -> None:
        if outcome.error:
            raise EngineError(outcome.error)
        answers[index] = grade(index, outcome.text)
        progress.advance(f", score {score([*answers.values()]):.1f}")

    try:
        await at_concurrency(target, requests, streams, on_end)
    except* EngineError as failures:
        raise failures.exceptions[0] from None
    return [answers[index] for index in range(len(requests))]


async def at_rate(
    target: Target, requests: Sequence[Request], rate: float, seed: int, on_end: OnEnd
) -> list[Outcome]:
    """Poisson arrivals, however many requests are still open."""
    outcomes: list[Outcome] = []

    async def arrive(index: int) -> None:
        await _send(target, requests[index], outcomes[index])
        on_end(index, outcomes[index])

    start = time.perf_counter()
    async with asyncio.TaskGroup() as group:
        for index, offset in enumerate(_arrival_times(len(requests), rate, seed)):
            await asyncio.sleep(start + offset - time.perf_counter())
            # A request that leaves late is timed from when it was due, as its user would time it.
            outcomes.append(Outcome(min(start + offset, time.perf_counter())))
            group.create_task(arrive(index))
    return outcomes


def _arrival_times(count: int, rate: float, seed: int) -> list[float]:
    """Given how many arrive in a span, a Poisson process spreads them uniformly over it.

    Fixing both ends of the span makes even a short run offer exactly the rate.
    """
    rng, span = random.Random(seed), (count - 1) / rate
    return sorted([0.0, span, *(rng.uniform(0, span) for _ in range(count - 2))][:count])


async def _send(target: Target, request: Request, outcome: Outcome) -> None:
    await target.send(request, outcome)
    outcome.ended = time.perf_counter()
    if outcome.error:
        outcome.error = f"{request.origin}: {outcome.error}"
