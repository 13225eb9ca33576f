"""Send costly requests while a neighbour streams, and print what each did to the server.

    python -m tests.server.neighbours [--only WORDS] [any flag of aserve serve]

The model is small and random, with one layer and a sliding window, so that a step's arithmetic
hides little. The neighbour and the checks of /health each run in a process of their own.
"""

import argparse
import asyncio
import collections
import contextlib
import io
import json
import multiprocessing
import tempfile
import threading
import time
from http.client import HTTPConnection
from pathlib import Path

import psutil

from tests.checkpoints import write_checkpoint
from tests.server.drills import conduct, health_watch, status, wait_for_status

LONG = [3 + n * n % 251 for n in range(100_000)]
FLAGS = ["--device=cpu", "--kv-cache-tokens=160000", "--speculative=ngram", "--stall-timeout=60"]


def regex(pattern):
    return dict(prompt="a", response_format={"type": "regex", "regex": pattern})


def schema(definition, **fields):
    wanted = {"type": "json_schema", "json_schema": {"schema": definition}}
    return dict(prompt="a", response_format=wanted, **fields)


def record(count, required):
    fields = {f"field{n}": {"type": "integer"} for n in range(count)}
    return {"type": "object", "properties": fields, "required": list(fields) if required else []}


def crowd(prompts):
    return [dict(prompt=["a"] * prompts, n=128, stop=["ab", "cd"], max_tokens=2)] * 100


def cases():
    """By name, the bodies that are sent at once. `leave` is when the client leaves, in seconds."""
    scored = dict(prompt=LONG[:2000], echo=True, logprobs=20, n=64, max_tokens=1)
    keys = {f"k{n}": 0 for n in range(1_100_000)}
    return {
        "nothing costly": [dict(prompt="a")],
        "a regex of a? 20,000 times": [regex("a?" * 20_000)],
        "a regex of a? 60,000 times": [regex("a?" * 60_000)],
        "2,000 properties, n=128, client leaves": [schema(record(2000, True), n=128, leave=3)],
        "499 optional properties": [schema(record(499, False))],
        "a schema that is its own $ref": [schema({"$ref": "#"})],
        "((a{1000}){1000}){1000}": [regex("((a{1000}){1000}){1000}")],
        "100 requests of 8 prompts, n=128": crowd(8),
        "100 requests of 4 prompts, n=128": crowd(4),
        "2,000 tokens, echo, logprobs=20, n=64": [scored],
        "the same, streamed": [scored | {"stream": True}],
        "14 MB of unknown keys": [dict(prompt="a") | keys],
        "14 MB of token ids": [dict(prompt=[7] * 4_700_000)],
        "14 MB of large token ids": [dict(prompt=[300] * 2_800_000)],
        "14 MB of text": [dict(prompt="word " * 2_800_000)],
        "14 MB of objects": [dict(prompt="a", extra=[{"a": "b" * 25}] * 390_000)],
        "14 MB of nested keys": [dict(prompt="a", stream_options=keys)],
        "14 MB of prompts": [dict(prompt=[[7, 7]] * 390_000 + [[7] * 3_500_000])],
        "14 MB of text, 30 times": [dict(prompt="word " * 2_800_000)] * 30,
        "the first draft after 100,000 tokens": [dict(prompt=LONG, temperature=0)],
        # The first request takes enough of the cache that the second has to wait for it.
        "100,000 cached tokens wait": [
            dict(prompt=LONG[:40_000:-1][:35_000], max_tokens=1500, ignore_eos=True),
            dict(prompt=LONG + LONG[:25_000], delay=3),
        ],
        "four equal prompts of 1,000 tokens": [dict(prompt=[LONG[500:1500]] * 4, max_tokens=1)],
    }


@contextlib.contextmanager
def neighbour(http):
    """A stream that runs meanwhile. Gives its longest gap in ms, which the caller may reset."""
    gap, stop = multiprocessing.Value("d", 0.0), multiprocessing.Event()
    body = dict(prompt="a", max_tokens=10**6, ignore_eos=True, stream=True, return_token_ids=True)

    def read():
        connection = HTTPConnection(http._base_url.host, http._base_url.port)
        connection.request("POST", "/v1/completions", json.dumps(body))
        response = connection.getresponse()
        assert response.status == 200 and response.readline()
        while (last := time.monotonic()) and not stop.is_set():
            assert response.readline()
            gap.value = max(gap.value, 1e3 * (time.monotonic() - last))

    (process := multiprocessing.Process(target=read)).start()
    try:
        yield gap
    finally:
        stop.set()
        process.join()
    assert process.exitcode == 0, "The neighbour's stream broke."


@contextlib.contextmanager
def memory_watch(frontend):
    """Gives each process's peak growth in MB. One that starts meanwhile counts from nothing."""

    def sizes():
        found = {}
        for process in [frontend, *frontend.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                found[process.pid] = process.memory_info().rss >> 20
        return found

    before, growth, stop = sizes(), collections.Counter(), threading.Event()

    def watch():
        while not stop.wait(0.03):
            for pid, size in sizes().items():
                growth[pid] = max(growth[pid], size - before.get(pid, 0))

    (thread := threading.Thread(target=watch)).start()
    try:
        yield growth
    finally:
        stop.set()
        thread.join()


async def send(http, data, leave, delay):
    await asyncio.sleep(delay)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(leave), http.post("/v1/completions", data=data) as response:
            async for _ in response.content.iter_any():
                pass
            return response.status
    return "left"


async def measure(http, frontend, bodies):
    requests = [
        (io.BytesIO(json.dumps(body).encode()), body.get("leave"), body.get("delay", 0))
        for body in bodies
    ]
    await wait_for_status(http, lambda now: not now["running"] and not now["waiting"])
    with neighbour(http) as gap, health_watch(http) as health, memory_watch(frontend) as growth:
        await asyncio.sleep(1)
        usual, gap.value, health.value = gap.value, 0, 0
        before, began = await status(http), time.monotonic()
        statuses = await asyncio.gather(*(send(http, *request) for request in requests))
        seconds = time.monotonic() - began
        await asyncio.sleep(0.5)  # for work that outlasts its request
        now = await status(http)
    prompt, cached = (now[name] - before[name] for name in ("prompt_tokens", "cached_tokens"))
    own = growth.pop(frontend.pid, 0)
    ranks = [growth.pop(rank["pid"], 0) for rank in now["ranks"]]
    return (
        f"{dict(collections.Counter(statuses))} in {seconds:.1f} s; gap {gap.value:.0f} ms (usual "
        f"{usual:.0f}); /health {health.value:.0f} ms; growth in MB: frontend {own}, ranks "
        f"{max(ranks)}, others {max(growth.values(), default=0)}; {prompt - cached} prompt tokens "
        "computed"
    )


async def neighbours(http, frontend, only=""):
    await send(http, json.dumps(regex("a")), None, 0)  # the first grammar loads its library
    for name, bodies in cases().items():
        if only in name:
            print(f"{name}:\n  {await measure(http, frontend, bodies)}", flush=True)
    # Other work on the machine lengthens every figure above.
    return {"restarts": (await status(http))["restarts"], "load_average": psutil.getloadavg()[0]}


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--only", default="")
    parser.add_argument("--model")
    arguments, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        shape = dict(num_hidden_layers=1, max_position_embeddings=1 << 17)
        model = arguments.model or write_checkpoint(Path(scratch), "mistral", **shape)
        print(asyncio.run(conduct(neighbours, model, FLAGS + flags, only=arguments.only)))


if __name__ == "__main__":
    main()
