"""aserve over HTTP against transformers' `generate`, on the CPU in BF16, and aserve's memory.

python -m benchmarks.cpu MODEL
"""

import asyncio
import random
import statistics
import sys
import time

import aiohttp
import psutil
import torch
from transformers import AutoModelForCausalLM

from tests.cli.processes import serving

# streams, requests, prompt tokens, output tokens
WORKLOADS = {"cpu-single": (1, 3, 64, 64), "cpu-batch": (16, 32, 128, 64)}
ROUNDS = 5


def prompts(count, length):
    return [random.choices(range(100, 30000), k=length) for _ in range(count)]


async def served_rate(url, streams, requests, length, output):
    waiting = prompts(requests, length)

    async def user(client):
        while waiting:
            body = dict(prompt=waiting.pop(), max_tokens=output, temperature=1, ignore_eos=True)
            async with client.post("/v1/completions", json=body | {"stream": True}) as reply:
                assert b'"finish_reason":"length"' in await reply.read()

    # The client shares the cores, so it decodes nothing.
    async with aiohttp.ClientSession(url) as client:
        start = time.perf_counter()
        await asyncio.gather(*(user(client) for _ in range(streams)))
        return requests * output / (time.perf_counter() - start)


def generated_rate(model, streams, requests, length, output):
    start = time.perf_counter()
    for batch in torch.tensor(prompts(requests, length)).split(streams):
        lengths = dict(min_new_tokens=output, max_new_tokens=output)
        model.generate(batch, attention_mask=torch.ones_like(batch), do_sample=True, **lengths)
    return requests * output / (time.perf_counter() - start)


def main():
    model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.bfloat16)
    generated_rate(model, 2, 2, 16, 4)
    with serving(sys.argv[1], "--device", "cpu", "--dtype", "bfloat16") as server:
        asyncio.run(served_rate(server.url, 2, 2, 16, 4))
        for name, workload in WORKLOADS.items():
            # Taking turns, so that a machine whose speed drifts treats both alike.
            rounds = [
                (asyncio.run(served_rate(server.url, *workload)), generated_rate(model, *workload))
                for _ in range(ROUNDS)
            ]
            ours, theirs = map(statistics.median, zip(*rounds, strict=True))
            ratios = ", ".join(f"{a / b:.2f}" for a, b in rounds)
            print(f"{name}: {ours:.1f} against {theirs:.1f} tokens/s; each round's ratio: {ratios}")
        frontend = psutil.Process(server.pid)
        sizes = [
            each.memory_info().rss >> 20 for each in [frontend, *frontend.children(recursive=True)]
        ]
        print(f"resident afterwards: the frontend {sizes[0]} MB, all processes {sum(sizes)} MB")


if __name__ == "__main__":
    main()
