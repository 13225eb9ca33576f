"""Put a server through faults, crowds, large requests or a long run, and print what it did.

    python -m tests.server.drills faults [--count 50] [--pp 3, or any flag of aserve serve]
    python -m tests.server.drills crowd [--count 2000]
    python -m tests.server.drills sizes
    python -m tests.server.drills soak [--count SECONDS]

Each starts its own server, on a small random model unless --model names another.
"""

import argparse
import asyncio
import collections
import contextlib
import json
import multiprocessing
import os
import random
import resource
import signal
import sys
import tempfile
import threading
import time
from http.client import HTTPConnection
from pathlib import Path

import aiohttp
import psutil

from tests.checkpoints import write_checkpoint
from tests.cli.processes import serving

PATTERN = {"type": "regex", "regex": "([a-z]{3},){100}"}
HELLO = [{"role": "user", "content": "Hello"}]


async def status(http):
    async with http.get("/status") as response:
        return await response.json()


async def wait_for_status(http, condition):
    async with asyncio.timeout(120):
        while not condition(now := await status(http)):  # noqa: ASYNC110
            await asyncio.sleep(0.02)
    return now


async def stream(http, leave_after=None, **body):
    """A streamed reply's text, and its longest pause."""
    text, pause, last = "", 0.0, time.monotonic()
    async with http.post("/v1/completions", json=body | {"stream": True}) as response:
        assert response.status == 200, await response.text()
        async for line in response.content:
            if line.startswith(b"data: {"):
                text += json.loads(line[6:])["choices"][0]["text"]
                pause, last = max(pause, time.monotonic() - last), time.monotonic()
                if leave_after is not None and len(text) >= leave_after:
                    break
    return text, pause


def rank_processes(frontend):
    """Its descendants but for its grammar compiler, which outlives any ranks."""
    found = []
    for process in frontend.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if "aserve.text.grammar_worker" not in process.cmdline():
                found.append(process)
    return found


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


async def faults(http, frontend, count=50):
    """Kill or stop a random rank under 16 streams, at times while the ranks restart."""
    chance, seen, replies, pauses = random.Random(0), set(), [], []
    kinds = [{"temperature": 0}, {}, {}, {"response_format": PATTERN}]
    bodies = [
        dict(prompt=f"Case {n}", seed=n, max_tokens=200, ignore_eos=True, **kinds[n % 4])
        for n in range(16)
    ]
    expected = [text for text, _ in await asyncio.gather(*(stream(http, **b) for b in bodies))]

    async def strike():
        for number in range(count):
            before = await wait_for_status(http, lambda now: now["state"] == "ready")
            if number % 4 != 3:
                goal = before["generated_tokens"] + chance.randrange(64, 800)
                before = await wait_for_status(
                    http, lambda now, n=goal: now["generated_tokens"] > n
                )
                victim = psutil.Process(chance.choice(before["ranks"])["pid"])
            else:  # one of the ranks that is starting in place of those just struck
                psutil.Process(before["ranks"][0]["pid"]).kill()
                restarts = before["restarts"]
                before = await wait_for_status(http, lambda now, n=restarts: now["restarts"] > n)
                await asyncio.sleep(chance.uniform(0.3, 0.9))
                victim = chance.choice([p for p in rank_processes(frontend) if not p.children()])
            seen.update(rank_processes(frontend))
            victim.send_signal(chance.choice([signal.SIGKILL, signal.SIGSTOP]))
            restarts = before["restarts"]
            await wait_for_status(http, lambda now, n=restarts: now["restarts"] > n)

    async def read(index):
        while not striking.done():
            text, pause = await stream(http, **bodies[index])
            replies.append(text == expected[index])
            pauses.append(pause)

    striking = asyncio.create_task(strike())
    await asyncio.gather(striking, *map(read, range(16)))
    now = await wait_for_status(http, lambda now: now["state"] == "ready")
    return dict(
        restarts=now["restarts"],
        replies=len(replies),
        changed=replies.count(False),
        strays=sum(map(is_alive, seen)),
        longest_pause_s=round(max(pauses), 1),
    )


@contextlib.contextmanager
def health_watch(http):
    """Ask /health from a process of its own, so that this one's work is not what is measured."""
    slowest, stop = multiprocessing.Value("d", 0.0), multiprocessing.Event()

    def ask():
        connection = HTTPConnection(http._base_url.host, http._base_url.port)
        while not stop.wait(0.005):
            began = time.monotonic()
            connection.request("GET", "/health")
            connection.getresponse().read()
            slowest.value = max(slowest.value, round(1e3 * (time.monotonic() - began)))

    (process := multiprocessing.Process(target=ask)).start()
    try:
        yield slowest
    finally:
        stop.set()
        process.join()


async def crowd(http, frontend, count=2000):
    """Many connections at once, each with one request."""

    async def ask():
        async with http.post("/v1/chat/completions", json=dict(messages=HELLO, max_tokens=8)) as r:
            await r.read()
            return r.status

    with health_watch(http) as slowest:
        statuses = await asyncio.gather(*(ask() for _ in range(count)))
    return dict(statuses=collections.Counter(statuses), slowest_health_ms=slowest.value)


async def sizes(http, frontend, count=10):
    """Each part of a request at a usual size and at `count` times that, then bodies of 15 MB."""

    def schema(n):
        fields = {f"field{i}": {"type": "integer"} for i in range(n)}
        return {"type": "object", "properties": fields, "required": list(fields)}

    def formatted(n):
        wanted = {"type": "json_schema", "json_schema": {"schema": schema(n)}}
        return dict(prompt="a", response_format=wanted)

    def tools(n):
        return [{"function": {"name": f"f{i}", "parameters": schema(5)}} for i in range(n)]

    cases = {
        "characters": ("/tokenize", 40_000, lambda n: dict(prompt="word " * (n // 5))),
        "messages": ("/tokenize", 200, lambda n: dict(messages=HELLO * n)),
        "tools": ("/tokenize", 40, lambda n: dict(messages=HELLO, tools=tools(n))),
        "ids": ("/detokenize", 8000, lambda n: dict(tokens=[70] * n)),
        "n": ("/v1/completions", 8, lambda n: dict(prompt="a", n=n)),
        "stop": ("/v1/completions", 4, lambda n: dict(prompt="a", stop=["ab" * 50] * n)),
        "logit_bias": (
            "/v1/completions",
            25,
            lambda n: dict(prompt="a", logit_bias=dict.fromkeys(range(n), 1)),
        ),
        "schema fields": ("/v1/completions", 50, formatted),
    }
    huge = {
        "text": dict(prompt="word " * 3_000_000),
        "ids": dict(prompt=[7] * 5_000_000),
        "objects": dict(prompt="a", extra=[{"a": "b" * 25}] * 390_000),
    }

    async def measure(path, body):
        data = json.dumps(body | {"max_tokens": 1}).encode()
        with health_watch(http) as slowest:
            began = time.monotonic()
            async with http.post(path, data=data) as response:
                await response.read()
            took = round(1e3 * (time.monotonic() - began))
        megabytes = frontend.memory_info().rss >> 20
        return f"{response.status} in {took} ms, /health {slowest.value:.0f} ms, {megabytes} MB"

    await measure("/v1/completions", formatted(1))  # the first grammar loads its library
    results = {}
    for name, (path, usual, body) in cases.items():
        for n in (usual, usual * count):
            results[f"{n} {name}"] = await measure(path, body(n))
    for name, body in huge.items():
        results[f"15 MB of {name}"] = await measure("/v1/completions", body)
    return results


async def soak(http, frontend, count=1200):
    """Aborts and preemptions for `count` seconds. Memory is compared with a quarter way in."""
    chance, end, done = random.Random(0), time.monotonic() + count, []

    def megabytes():
        return [
            each.memory_info().rss >> 20 for each in [frontend, *frontend.children(recursive=True)]
        ]

    async def user():
        while time.monotonic() < end:
            prompt = [70] * chance.randrange(100) + chance.choices(range(3, 250), k=40)
            leave_after = chance.choice([None, None, chance.randrange(50)])
            await stream(http, leave_after, prompt=prompt, max_tokens=chance.randrange(1, 400))
            done.append(leave_after is not None)

    users = asyncio.gather(*(user() for _ in range(24)))
    await asyncio.sleep(count / 4)
    early = megabytes()
    await users
    now = await wait_for_status(http, lambda now: now["free_cache_tokens"] == now["cache_tokens"])
    figures = {name: now[name] for name in ("preemptions", "restarts", "running", "waiting")}
    return figures | dict(requests=len(done), left=sum(done), early_mb=early, last_mb=megabytes())


async def conduct(drill, model, flags, **settings):
    shared = set(os.listdir("/dev/shm"))
    usual = ["--dtype=float32", "--kv-cache-tokens=4096", "--stall-timeout=10"]
    with serving(model, *usual, *flags) as server:
        log = collections.deque(maxlen=40)
        threading.Thread(target=log.extend, args=[server.stderr], daemon=True).start()
        connector, patience = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=None)
        try:
            async with aiohttp.ClientSession(
                server.url, connector=connector, timeout=patience
            ) as http:
                results = await drill(http, psutil.Process(server.pid), **settings)
        except BaseException:
            print(*log, sep="", file=sys.stderr)
            raise
        server.terminate()
        results["exit_status"] = server.wait(60)
    return results | {"new_shared_files": sorted(set(os.listdir("/dev/shm")) - shared)}


def main():
    drills = {drill.__name__: drill for drill in (faults, crowd, sizes, soak)}
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("drill", choices=drills)
    parser.add_argument("--count", type=int)
    parser.add_argument("--model")
    arguments, flags = parser.parse_known_args()
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    settings = {"count": arguments.count} if arguments.count else {}
    with tempfile.TemporaryDirectory() as scratch:
        model = arguments.model or write_checkpoint(Path(scratch), "llama")
        results = asyncio.run(conduct(drills[arguments.drill], model, flags, **settings))
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
