"""What the runtime itself costs, with a device that only sleeps. No model is measured.

python -m benchmarks.runtime.pipeline
"""

import statistics
import sys
import time
from itertools import pairwise

import psutil
import uvloop
from msgspec.structs import replace

from aserve import Workers
from tests.workers.harness import serving, toy_load

STAGES, STAGE_MS = 4, 10


class SleepingWorkers(Workers):
    _program = (sys.executable, "-m", "benchmarks.runtime.sleeping_rank")


def sleeping(stages, milliseconds):
    return replace(toy_load(pp=stages), model=str(milliseconds))


async def lone_request(client):
    request, arrivals = client.submit([0], 200), []
    for count in range(1, 201):
        await client.until(lambda count=count: len(client.tokens[request]) >= count)
        arrivals.append(time.perf_counter())
    gaps = [later - earlier for earlier, later in pairwise(arrivals)]
    added = [gap - slept for gap, slept in zip(gaps, client.logprobs[request][1:], strict=True)]
    hop = statistics.median(added) / STAGES * 1000
    print(f"lone request: {hop:.3f} ms added a hop (median of {len(added)} tokens)")


async def step_seconds(client, streams, tokens):
    """The mean time between steps, and the tokens in each, while every stream is decoding."""
    requests = [client.submit([0], tokens) for _ in range(streams)]
    marks = []
    for reached in (tokens // 10, tokens * 9 // 10):
        while len(client.tokens[requests[-1]]) < reached:
            client.changed.clear()
            await client.changed.wait()
        made = sum(len(client.tokens[request]) for request in requests)
        marks.append((time.perf_counter(), client.counters.steps, made))
    await client.until(lambda: all(request in client.ended for request in requests))
    seconds, steps, made = (last - first for first, last in zip(*marks, strict=True))
    return seconds / steps, made / steps


async def under_load(client, streams):
    seconds, tokens = await step_seconds(client, streams, 150)
    rate, ideal = tokens / seconds, streams / (STAGES * STAGE_MS / 1000)
    print(f"{streams} streams: {rate:.0f} tokens/s, {rate / ideal:.1%} of the ideal {ideal:.0f}")


def idle(pids):
    ranks = [psutil.Process(pid) for pid in pids]
    time.sleep(1)
    for rank in ranks:
        rank.cpu_percent()
    time.sleep(10)  # the frontend's loop is held up, which no rank minds
    print("idle, % of a core by rank:", [rank.cpu_percent() for rank in ranks])


async def main():
    with SleepingWorkers(STAGES) as workers:
        async with serving(sleeping(STAGES, STAGE_MS), workers) as client:
            await lone_request(client)
            for streams in (4, 64, 256):
                await under_load(client, streams)
            idle(client.pids)
    with SleepingWorkers(1) as workers:
        async with serving(sleeping(1, 0), workers) as client:
            for streams in (1, 256):
                seconds, _ = await step_seconds(client, streams, 5000)
                print(f"one rank, a device that takes no time, {streams} streams: ", end="")
                print(f"{seconds * 1e6:.0f} us a step")


if __name__ == "__main__":
    uvloop.run(main())
