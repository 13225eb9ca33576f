import asyncio
import statistics
import time
from itertools import pairwise

import msgspec
import pytest

from aserve.bench.figures import Spread, spread, summarize
from aserve.bench.load import _arrival_times, at_rate
from aserve.bench.plot import draw
from aserve.bench.table import format_remarks, format_table
from aserve.bench.target import Outcome
from aserve.bench.workloads import Style


def point():
    outcomes = [
        Outcome(10, 11, [10.1, 10.2, 10.9], prompt_tokens=30, output_tokens=5, cached_tokens=10),
        Outcome(11, 14, [11.5], prompt_tokens=10, output_tokens=1),
        Outcome(11, 12, [11.9], prompt_tokens=1000, output_tokens=1000, error="It broke."),
    ]
    return summarize("work", 2, None, [Style().made_up(1, 5)] * 3, outcomes, cpu_seconds=3.8)


def test_figures_worked_by_hand():
    found = point()
    assert (found.requests_per_s, found.output_tokens_per_s) == (0.5, 1.5)
    assert (found.prompt_tokens_per_s, found.failed) == (10, 1)
    assert (found.first_token_ms.min, found.first_token_ms.max) == (100, 500)
    assert (found.token_gap_ms.min, found.token_gap_ms.max) == (100, 700)
    assert (found.time_per_token_ms.mean, found.latency_ms.mean) == (200, 2000)
    row = "work 2 streams 0.50 1.50 10.0 500 / 500 / 500 700 / 700 / 700 3.00 / 3.00 / 3.00"
    assert format_table([found]).splitlines()[2].split() == row.split()
    remarks = "\n".join(format_remarks(found))
    for words in ("1 of 3 replies were shorter", "supplied 25%", "95% of a core", "It broke."):
        assert words in remarks


def test_percentiles():
    assert spread(n / 1e3 for n in range(199, -1, -1)) == Spread(99.5, 0, 100, 180, 190, 198, 199)
    assert spread([]) is None


def test_arrivals_are_poisson_at_exactly_the_rate():
    gaps = [b - a for a, b in pairwise(_arrival_times(5000, 10, seed=0))]
    assert statistics.mean(gaps) == pytest.approx(0.1)
    assert statistics.stdev(gaps) == pytest.approx(0.1, rel=0.05)  # as only an exponential's is
    assert _arrival_times(1, 10, seed=0) == [0]


async def test_a_slow_target_or_client_does_not_slow_the_arrivals():
    class Stuck:
        everyone = asyncio.Barrier(10)

        async def send(self, request, outcome):
            time.sleep(0.02)  # noqa: ASYNC251
            await self.everyone.wait()

    async with asyncio.timeout(20):
        outcomes = await at_rate(Stuck(), [Style().made_up(1, 1)] * 10, 900, 0, lambda *_: None)
    first = min(each.began for each in outcomes)
    assert outcomes[-1].began - first <= 0.011
    assert outcomes[-1].ended - first >= 0.2


def test_the_plot_puts_each_point_where_it_belongs(tmp_path):
    slow = msgspec.structs.replace(point(), concurrency=8, output_tokens_per_s=4, token_gap_ms=None)
    figure = draw([slow, point()], r"$\unknown$")
    latency, _, gap = figure.axes
    assert latency.lines[0].get_xydata().tolist() == [[1.5, 3], [4, 3]]
    assert [label.get_text() for label in latency.texts] == ["2", "8"]
    assert gap.lines[1].get_xydata().tolist() == [[1.5, 700]]
    figure.savefig(tmp_path / "plot.svg")  # which would fail on the name as a formula
