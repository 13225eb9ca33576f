"""aserve over HTTP against transformers' `generate`, on the CPU in BF16, and aserve's memory.

python -m benchmarks.cpu MODEL
"""

import asyncio
import random
import sys
import time

import openai
import psutil
import torch
from transformers import AutoModelForCausalLM

from tests.cli.processes import serving

# streams, requests, prompt tokens, output tokens
WORKLOADS = {"cpu-single": (1, 3, 64, 64), "cpu-batch": (16, 32, 128, 64)}


def prompts(count, length):
    return [random.choices(range(100, 30000), k=length) for _ in range(count)]


async def served_rate(url, streams, requests, length, output):
    waiting = prompts(requests, length)

    async def user(client):
        while waiting:
            chunks = await client.completions.create(
                model=sys.argv[1], prompt=waiting.pop(), max_tokens=output, temperature=1,
                stream=True, extra_body={"ignore_eos": True},
            )  # fmt: skip
            assert [chunk async for chunk in chunks][-1].choices[0].finish_reason == "length"

    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none") as client:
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
    with serving(sys.argv[1], "--device", "cpu", "--dtype", "bfloat16") as server:
        asyncio.run(served_rate(server.url, 2, 2, 16, 4))
        ours = {name: asyncio.run(served_rate(server.url, *w)) for name, w in WORKLOADS.items()}
        front = psutil.Process(server.pid)
        sizes = [each.memory_info().rss >> 20 for each in [front, *front.children(recursive=True)]]
        print(f"resident afterwards: the front {sizes[0]} MB, all processes {sum(sizes)} MB")
    model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.bfloat16)
    generated_rate(model, 2, 2, 16, 4)
    for name, workload in WORKLOADS.items():
        theirs = generated_rate(model, *workload)
        print(f"{name}: {ours[name]:.1f} against {theirs:.1f} tokens/s, {ours[name] / theirs:.2f}x")


if __name__ == "__main__":
    main()
