"""Kill the rank under the `chat` load, and time the pause: python -m benchmarks.recovery MODEL"""

import asyncio
import collections
import json
import os
import random
import signal
import sys
import threading
import time

import aiohttp

from tests.cli.processes import serving
from tests.server.drills import status, wait_for_status

STREAMS, REQUESTS, PROMPT, OUTPUT = 64, 192, 1024, 256


async def user(http, waiting, gaps, lengths):
    while waiting:
        body = dict(prompt=waiting.pop(), max_tokens=OUTPUT, ignore_eos=True, stream=True)
        body |= dict(temperature=1.0, stream_options={"include_usage": True})
        last = time.monotonic()
        async with http.post("/v1/completions", json=body) as response:
            async for line in response.content:
                if line.startswith(b"data: {"):
                    gaps.append(time.monotonic() - last)
                    last, chunk = time.monotonic(), line[6:]
        lengths[json.loads(chunk)["usage"]["completion_tokens"]] += 1


async def main(url):
    waiting = [random.choices(range(100, 30000), k=PROMPT) for _ in range(REQUESTS)]
    gaps, lengths = [], collections.Counter()
    async with aiohttp.ClientSession(url) as http:
        users = asyncio.gather(*(user(http, waiting, gaps, lengths) for _ in range(STREAMS)))
        now = await wait_for_status(http, lambda now: now["generated_tokens"] > STREAMS * 100)
        os.kill(now["ranks"][0]["pid"], signal.SIGKILL)
        await users
        restarts = (await status(http))["restarts"]
    print(f"{restarts} restart, {lengths[OUTPUT]} of {REQUESTS} whole, pause {max(gaps):.1f} s")


if __name__ == "__main__":
    with serving(sys.argv[1]) as server:
        threading.Thread(target=server.stderr.read, daemon=True).start()
        asyncio.run(main(server.url))
