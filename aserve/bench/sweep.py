"""Warm a target up and measure it, for each workload under each load."""

import sys
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass, replace

from aserve.bench.figures import Point, describe_load, summarize
from aserve.bench.load import at_concurrency, at_rate
from aserve.bench.progress import ProgressLine
from aserve.bench.target import Outcome, Target
from aserve.bench.workloads import FIRST_ID, DataSet, Style, Workload
from aserve.core.errors import StartupError

_SMALL_VOCABULARIES = (4000, 256)
_REQUESTS_A_STREAM = 4
_SECONDS_OF_ARRIVALS = 20
_MAX_TOKENS = 100_000_000  # prompts are made before the clock starts, at 40 bytes a token


@dataclass(frozen=True)
class Sweep:
    workloads: Sequence[Workload]
    concurrencies: Sequence[int] = ()  # with no rates either, each workload has its own
    rates: Sequence[float] = ()
    count: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        for workload, streams, rate in self._loads():
            length = 0 if isinstance(workload, DataSet) else workload.input_len
            if (tokens := length * self._count(workload, streams, rate)) > _MAX_TOKENS:
                raise StartupError(
                    f"The prompts would have {tokens:,} tokens in all, and the limit is "
                    f"{_MAX_TOKENS:,}. Lower --requests."
                )

    async def first_contact(self, target: Target, style: Style) -> Style:
        """Have one small request answered. No API tells a vocabulary's size, so it finds out."""
        first = self.workloads[0]
        form = first.form(style.form) if isinstance(first, DataSet) else style.form
        for limit in (style.id_limit, *_SMALL_VOCABULARIES):
            request = replace(style, form=form).made_up(8, 2)
            if form == "ids":
                request = replace(request, prompt=[limit - 1] * 8)
            await target.send(request, outcome := Outcome(0.0))
            if not outcome.error:
                if limit != style.id_limit:
                    print(f"Prompts use the ids {FIRST_ID} to {limit - 1}.", file=sys.stderr)
                return replace(style, id_limit=limit)
            if form != "ids" or not outcome.refused:
                break
        advice = " Some servers need --prompts text, --prompts chat or --no-ignore-eos."
        raise StartupError(f"The first request failed. {outcome.error}{advice * outcome.refused}")

    async def points(self, target: Target, style: Style) -> AsyncIterator[Point]:
        for load in self._loads():
            yield await self._measure(target, style, *load)

    def _loads(self) -> Iterator[tuple[Workload, int | None, float | None]]:
        for workload in self.workloads:
            if self.rates:
                yield from ((workload, None, rate) for rate in self.rates)
            else:
                counts = self.concurrencies or [workload.concurrency]
                yield from ((workload, streams, None) for streams in counts)

    async def _measure(
        self,
        target: Target,
        style: Style,
        workload: Workload,
        streams: int | None,
        rate: float | None,
    ) -> Point:
        requests = workload.requests(style, self._count(workload, streams, rate), self.seed)
        title = f"{workload.name}, {describe_load(streams, rate)}"
        progress = ProgressLine(title, len(requests))

        def on_end(index: int, outcome: Outcome) -> None:
            progress.advance()

        # Whatever fails here fails again below, where it is counted.
        warm_up = workload.warm_up(style, min(streams or 2, len(requests)))
        await at_concurrency(target, warm_up, len(warm_up), lambda index, outcome: None)
        drafted, accepted = await target.count_drafts()
        progress.restart_clock()
        cpu_before = time.thread_time()
        if rate:
            outcomes = await at_rate(target, requests, rate, self.seed, on_end)
        else:
            outcomes = await at_concurrency(target, requests, streams or 1, on_end)
        cpu_seconds = time.thread_time() - cpu_before
        point = summarize(workload.name, streams, rate, requests, outcomes, cpu_seconds)
        if (after := await target.count_drafts())[0] > drafted:
            point.drafted_tokens, point.accepted_tokens = after[0] - drafted, after[1] - accepted
        return point

    def _count(self, workload: Workload, streams: int | None, rate: float | None) -> int:
        if self.count:
            return self.count
        if workload.count and (isinstance(workload, DataSet) or streams == workload.concurrency):
            return workload.count
        enough = _REQUESTS_A_STREAM * streams if streams else _SECONDS_OF_ARRIVALS * (rate or 0)
        return max(round(enough), 8)
